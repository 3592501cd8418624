// The types of the constants that describe a convolution: see _problem.py.
//
// Positions are unsigned and wrap, so one comparison finds the padding on both sides.

struct Axis {
    input: u32,
    output: u32,
    taps: u32,
    is_spread: bool,
    is_reversed: bool,
    origin: u32,
    phases: u32,
    tap_step: u32,
    phase_outputs: u32,
    phase_taps: u32,
    stride: u32,
    dilation: u32,
}

// In elements. For the weights, `outer` steps between filters; otherwise between images.
struct Strides {
    outer: u32,
    group: u32,
    channel: u32,
    row: u32,
    column: u32,
}

// Its output i is `output + i * axis.phases`, its tap t is `tap + t * axis.tap_step`, and together
// they read the input at `origin + i * axis.stride + t * axis.dilation`.
struct Phase {
    output: u32,
    tap: u32,
    origin: u32,
}

fn phase_of(axis: Axis, number: u32, table_start: u32) -> Phase {
    if !axis.is_spread {
        return Phase(0u, 0u, axis.origin);
    }
    let entry = launch.phases[table_start + number];
    return Phase(number, entry.x, entry.y);
}

fn row_phase(number: u32) -> Phase {
    return phase_of(ROWS, number, 0u);
}

fn column_phase(number: u32) -> Phase {
    return phase_of(COLUMNS, number, ROWS.phases);
}

fn weight_offset(channel: u32, tap_row: u32, tap_column: u32) -> u32 {
    let row = select(tap_row, ROWS.taps - 1u - tap_row, ROWS.is_reversed);
    let column = select(tap_column, COLUMNS.taps - 1u - tap_column, COLUMNS.is_reversed);
    return channel * W.channel + row * W.row + column * W.column;
}

// What lies outside is replaced by zero and not multiplied by it, so no NaN leaks out of a window.
fn first_or_zero(offset: u32, is_inside: bool) -> f32 {
    return select(0.0, first[select(0u, offset, is_inside)], is_inside);
}

fn second_or_zero(offset: u32, is_inside: bool) -> f32 {
    return select(0.0, second[select(0u, offset, is_inside)], is_inside);
}
