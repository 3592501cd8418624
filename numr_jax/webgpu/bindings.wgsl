// The buffers, which are the same for every shader. Every source starts with this file.

// What varies between the pieces of a call. The order is that of `Launch` in _shaders.py.
struct Launch {
    items: u32,   // each has weights of its own
    images: u32,  // of each item
    // The distance between items. It is zero for an operand that they share.
    first_step: u32,
    second_step: u32,
    bias_step: u32,
    result_step: u32,
    accumulates: u32,  // whether the result already holds the sum over earlier images
    slices: u32,       // each sum is cut into this many, which sum.wgsl adds
    lanes: u32,        // how many threads of sum.wgsl share a sum
    phases: array<vec2u>,  // (first tap, origin) for each phase of the rows, then of the columns
}

@group(0) @binding(0) var<storage, read> launch: Launch;
@group(0) @binding(1) var<storage, read> first: array<f32>;
@group(0) @binding(2) var<storage, read> second: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read_write> result: array<f32>;

// The grid has a second dimension only because one may be as short as 65,535.
fn workgroup_number(id: vec3u, grid: vec3u) -> u32 {
    return id.y * grid.x + id.x;
}

// Removes the lowest digit, in base `base`, from a number and returns it.
fn take(number: ptr<function, u32>, base: u32) -> u32 {
    let digit = *number % base;
    *number /= base;
    return digit;
}

fn result_start(item: u32, slice: u32) -> u32 {
    return (slice * launch.items + item) * launch.result_step;
}
