// Dense and grouped convolutions, and their weight gradients, as a tiled implicit matrix product:
//
//     result[line, filter] = sum over depth of first[line, depth] * second[depth, filter]
//
// In a convolution the lines are the pixels and the depth is the window (taps and channels). In the
// weight gradient they change places. Either way `first` is x, gathered on the fly.
//
// A workgroup owns a tile of the result and walks the depth in steps. It stages each step's operands
// in workgroup memory, and fetches the next step's into registers while it multiplies. Lines and
// filters go in quads whose members lie a quarter of the tile apart. So workgroup memory is used in
// whole vectors, and still neighbouring threads touch neighbouring addresses in the arrays.

const LINE_THREADS = LINE_QUADS / OWN_LINE_QUADS;
const FILTER_THREADS = FILTER_QUADS / OWN_FILTER_QUADS;
const LOADERS = THREADS / STEP;  // the threads that load for one depth
const PIXELS = ROWS.phase_outputs * COLUMNS.phase_outputs;
const WINDOW = ROWS.phase_taps * COLUMNS.phase_taps * CHANNELS;

// The spare quad keeps threads that store different depths in different banks.
var<workgroup> first_tile: array<array<vec4f, LINE_QUADS + 1u>, STEP>;
var<workgroup> second_tile: array<array<vec4f, FILTER_QUADS + 1u>, STEP>;

// A pixel, or an element of the window. One of each add up to a position in x.
struct Place {
    x: u32,
    row: u32,
    column: u32,
    own: u32,  // the offset of a pixel in y, or of the window's element in w
    exists: bool,
}

fn pixel(number: u32, rows: Phase, columns: Phase) -> Place {
    var image = number;
    let j = take(&image, COLUMNS.phase_outputs);
    let i = take(&image, ROWS.phase_outputs);
    let row = rows.origin + i * ROWS.stride;
    let column = columns.origin + j * COLUMNS.stride;
    let y_row = rows.output + i * ROWS.phases;
    let y_column = columns.output + j * COLUMNS.phases;
    return Place(
        image * X.outer + row * X.row + column * X.column,
        row,
        column,
        image * Y.outer + y_row * Y.row + y_column * Y.column,
        (image < launch.images) & (y_row < ROWS.output) & (y_column < COLUMNS.output),
    );
}

fn window_element(number: u32, rows: Phase, columns: Phase) -> Place {
    var rest = number;
    let inner_channel = take(&rest, select(1u, CHANNELS, X.channel == 1u));
    let j = take(&rest, COLUMNS.phase_taps);
    let i = take(&rest, ROWS.phase_taps);
    let channel = select(rest, inner_channel, X.channel == 1u);
    let row = i * ROWS.dilation;
    let column = j * COLUMNS.dilation;
    let tap_row = rows.tap + i * ROWS.tap_step;
    let tap_column = columns.tap + j * COLUMNS.tap_step;
    return Place(
        channel * X.channel + row * X.row + column * X.column,
        row,
        column,
        weight_offset(channel, tap_row, tap_column),
        (number < WINDOW) & (tap_row < ROWS.taps) & (tap_column < COLUMNS.taps),
    );
}

fn place(is_pixel: bool, number: u32, rows: Phase, columns: Phase) -> Place {
    if is_pixel {
        return pixel(number, rows, columns);
    }
    return window_element(number, rows, columns);
}

// Deals out (a, b) below (a_count, b_count), so that neighbouring threads differ in the chosen one.
fn deal(thread: u32, a_count: u32, b_count: u32, along_a: bool) -> vec2u {
    if along_a {
        return vec2u(thread % a_count, thread / a_count % b_count);
    }
    return vec2u(thread / b_count % a_count, thread % b_count);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let line_count = select(launch.images * PIXELS, WINDOW, IS_WEIGHT_GRADIENT);
    let depth = select(WINDOW, launch.images * PIXELS, IS_WEIGHT_GRADIENT);
    var item = workgroup_number(id, grid);
    let first_filter = take(&item, (FILTERS - 1u) / (4u * FILTER_QUADS) + 1u) * 4u * FILTER_QUADS;
    let group = take(&item, GROUPS);
    let columns = column_phase(take(&item, COLUMNS.phases));
    let rows = row_phase(take(&item, ROWS.phases));
    let first_line = take(&item, (line_count - 1u) / (4u * LINE_QUADS) + 1u) * 4u * LINE_QUADS;
    let slice = take(&item, launch.slices);
    if item >= launch.items {
        return;
    }

    let slice_depth = ((depth - 1u) / (launch.slices * STEP) + 1u) * STEP;
    let has_taps = (rows.tap < ROWS.taps) & (columns.tap < COLUMNS.taps);
    let start = slice * slice_depth;
    let end = select(0u, min(start + slice_depth, depth), has_taps);

    let second_filter_stride = select(W.outer, Y.channel, IS_WEIGHT_GRADIENT);
    let result_filter_stride = select(Y.channel, W.outer, IS_WEIGHT_GRADIENT);
    let first_start = item * launch.first_step + group * X.group;
    let second_start = item * launch.second_step + group * select(W.group, Y.group, IS_WEIGHT_GRADIENT);

    // Each thread loads at one depth of a step, and always for the same lines and filters. Past the
    // last of these it repeats that one, whose products are not stored.
    let first_loader = deal(thread, STEP, LOADERS, (X.channel == 1u) != IS_WEIGHT_GRADIENT);
    let second_loader = deal(thread, STEP, LOADERS, second_filter_stride != 1u);
    var lines: array<array<Place, 4>, LINE_LOADS>;
    for (var load = 0u; load < LINE_LOADS; load++) {  // unrolled
        for (var member = 0u; member < 4u; member++) {  // unrolled
            let number = first_line + first_loader.y + load * LOADERS + member * LINE_QUADS;
            lines[load][member] = place(!IS_WEIGHT_GRADIENT, min(number, line_count - 1u), rows, columns);
        }
    }

    let owner = deal(thread, FILTER_THREADS, LINE_THREADS, result_filter_stride == 1u);
    var sums: array<array<mat4x4f, OWN_FILTER_QUADS>, OWN_LINE_QUADS>;  // [..][..][line][filter]
    var first_quads: array<vec4f, LINE_LOADS>;
    var second_quads: array<vec4f, FILTER_LOADS>;

    // A turn loads one step and multiplies the one before, so there is one more turn than steps.
    for (var next = start; next < end + STEP; next += STEP) {
        let first_depth = place(IS_WEIGHT_GRADIENT, next + first_loader.x, rows, columns);
        for (var load = 0u; load < LINE_LOADS; load++) {  // unrolled
            for (var member = 0u; member < 4u; member++) {  // unrolled
                let at = lines[load][member];
                first_quads[load][member] = first_or_zero(
                    first_start + at.x + first_depth.x,
                    first_depth.exists
                        & (at.row + first_depth.row < ROWS.input)
                        & (at.column + first_depth.column < COLUMNS.input),
                );
            }
        }
        let second_depth = place(IS_WEIGHT_GRADIENT, next + second_loader.x, rows, columns);
        for (var load = 0u; load < FILTER_LOADS; load++) {  // unrolled
            for (var member = 0u; member < 4u; member++) {  // unrolled
                let number = first_filter + second_loader.y + load * LOADERS + member * FILTER_QUADS;
                second_quads[load][member] = second_or_zero(
                    second_start + min(number, FILTERS - 1u) * second_filter_stride + second_depth.own,
                    second_depth.exists,
                );
            }
        }

        if next > start {
            for (var k = 0u; k < STEP; k++) {  // unrolled
                for (var i = 0u; i < OWN_LINE_QUADS; i++) {  // unrolled
                    let a = first_tile[k][owner.y + i * LINE_THREADS];
                    for (var j = 0u; j < OWN_FILTER_QUADS; j++) {  // unrolled
                        let b = second_tile[k][owner.x + j * FILTER_THREADS];
                        sums[i][j][0] = fma(a.xxxx, b, sums[i][j][0]);
                        sums[i][j][1] = fma(a.yyyy, b, sums[i][j][1]);
                        sums[i][j][2] = fma(a.zzzz, b, sums[i][j][2]);
                        sums[i][j][3] = fma(a.wwww, b, sums[i][j][3]);
                    }
                }
            }
        }
        workgroupBarrier();
        for (var load = 0u; load < LINE_LOADS; load++) {  // unrolled
            let quad = first_loader.y + load * LOADERS;
            if quad < LINE_QUADS {
                first_tile[first_loader.x][quad] = first_quads[load];
            }
        }
        for (var load = 0u; load < FILTER_LOADS; load++) {  // unrolled
            let quad = second_loader.y + load * LOADERS;
            if quad < FILTER_QUADS {
                second_tile[second_loader.x][quad] = second_quads[load];
            }
        }
        workgroupBarrier();
    }

    var biases: array<vec4f, OWN_FILTER_QUADS>;
    if HAS_BIAS && slice == 0u {
        for (var j = 0u; j < OWN_FILTER_QUADS; j++) {  // unrolled
            for (var member = 0u; member < 4u; member++) {  // unrolled
                let number = first_filter + owner.x + j * FILTER_THREADS + member * FILTER_QUADS;
                biases[j][member] = bias[item * launch.bias_step + group * FILTERS + min(number, FILTERS - 1u)];
            }
        }
    }
    let group_start = result_start(item, slice) + group * select(Y.group, W.group, IS_WEIGHT_GRADIENT);
    for (var i = 0u; i < OWN_LINE_QUADS; i++) {  // unrolled
        for (var line_member = 0u; line_member < 4u; line_member++) {  // unrolled
            let line_number = first_line + owner.y + i * LINE_THREADS + line_member * LINE_QUADS;
            let at = place(!IS_WEIGHT_GRADIENT, line_number, rows, columns);
            for (var j = 0u; j < OWN_FILTER_QUADS; j++) {  // unrolled
                let values = sums[i][j][line_member] + biases[j];
                for (var member = 0u; member < 4u; member++) {  // unrolled
                    let number = first_filter + owner.x + j * FILTER_THREADS + member * FILTER_QUADS;
                    if at.exists & (number < FILTERS) {
                        result[group_start + at.own + number * result_filter_stride] = values[member];
                    }
                }
            }
        }
    }
}
