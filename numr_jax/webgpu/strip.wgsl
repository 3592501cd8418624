// What the two depthwise shaders share. They work on strips of STRIP outputs down one column, and
// on TAPS taps down one column of the window at a time. Those overlap in their inputs, which are
// therefore loaded once: output i and tap t use number `i * OUTPUT_SPACING + t * TAP_SPACING`.

const STRIPS = (ROWS.phase_outputs - 1u) / STRIP + 1u;
const TAP_BLOCKS = (ROWS.phase_taps - 1u) / TAPS + 1u;

// The inputs of a strip and a block of taps, from the plane of x that starts at `plane`.
fn load_span(plane: u32, rows: Phase, strip: u32, tap_block: u32, column: u32) -> array<f32, SPAN> {
    let top = rows.origin + strip * STRIP * ROWS.stride + tap_block * TAPS * ROWS.dilation;
    var span: array<f32, SPAN>;
    for (var i = 0u; i < SPAN; i++) {  // unrolled
        let row = top + i * SPAN_STRIDE;
        span[i] = first_or_zero(
            plane + row * X.row + column * X.column,
            (row < ROWS.input) & (column < COLUMNS.input),
        );
    }
    return span;
}

fn output_row(rows: Phase, strip: u32, i: u32) -> u32 {
    return rows.output + (strip * STRIP + i) * ROWS.phases;
}

fn tap_row(rows: Phase, tap_block: u32, t: u32) -> u32 {
    return rows.tap + (tap_block * TAPS + t) * ROWS.tap_step;
}
