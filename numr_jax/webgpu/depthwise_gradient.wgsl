// The weight gradient for groups that are too small for a matrix product. `second` is y's gradient.
//
// A thread sums one block of taps of one filter in registers, over every `launch.slices`th strip of
// all the images. Neighbouring threads follow y's innermost axis: they differ in the channel or,
// with channels first, in the slice.

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    var item = workgroup_number(id, grid) * THREADS + thread;
    let inner = take(&item, select(launch.slices, GROUPS * FILTERS, Y.channel == 1u));
    let columns = column_phase(take(&item, COLUMNS.phases));
    let phase_column = take(&item, COLUMNS.phase_taps);
    let rows = row_phase(take(&item, ROWS.phases));
    let tap_block = take(&item, TAP_BLOCKS);
    let channel = take(&item, CHANNELS);
    let outer = take(&item, select(GROUPS * FILTERS, launch.slices, Y.channel == 1u));
    let y_channel = select(outer, inner, Y.channel == 1u);
    let slice = select(inner, outer, Y.channel == 1u);
    let w_column = columns.tap + phase_column * COLUMNS.tap_step;
    if item >= launch.items || w_column >= COLUMNS.taps {
        return;
    }

    let group = y_channel / FILTERS;
    let x_start = item * launch.first_step + group * X.group + channel * X.channel;
    let y_start = item * launch.second_step + y_channel * Y.channel;

    var sums: array<f32, TAPS>;
    for (var turn = slice; turn < launch.images * STRIPS * COLUMNS.phase_outputs; turn += launch.slices) {
        var image = turn;
        let j = take(&image, COLUMNS.phase_outputs);
        let strip = take(&image, STRIPS);
        let column = columns.origin + j * COLUMNS.stride + phase_column * COLUMNS.dilation;
        let span = load_span(x_start + image * X.outer, rows, strip, tap_block, column);
        let y_column = columns.output + j * COLUMNS.phases;
        for (var i = 0u; i < STRIP; i++) {  // unrolled
            let y_row = output_row(rows, strip, i);
            let exists = (y_row < ROWS.output) & (y_column < COLUMNS.output);
            let factor = second_or_zero(y_start + image * Y.outer + y_row * Y.row + y_column * Y.column, exists);
            for (var t = 0u; t < TAPS; t++) {  // unrolled
                let value = select(0.0, span[i * OUTPUT_SPACING + t * TAP_SPACING], exists);
                sums[t] = fma(value, factor, sums[t]);
            }
        }
    }

    let w_start = result_start(item, slice) + group * W.group + y_channel % FILTERS * W.outer;
    for (var t = 0u; t < TAPS; t++) {  // unrolled
        let w_row = tap_row(rows, tap_block, t);
        if w_row < ROWS.taps {
            result[w_start + weight_offset(channel, w_row, w_column)] = sums[t];
        }
    }
}
