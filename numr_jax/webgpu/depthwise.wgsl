// Convolutions whose groups are too small for a matrix product, depthwise ones above all.
//
// A thread sums one strip of one output channel in registers. Neighbouring threads follow y's
// innermost axis, so in either layout their loads coalesce, and the cache serves what they share.

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    var item = workgroup_number(id, grid) * THREADS + thread;
    let inner_channel = take(&item, select(1u, GROUPS * FILTERS, Y.channel == 1u));
    let y_column = take(&item, COLUMNS.output);
    let rows = row_phase(take(&item, ROWS.phases));
    let strip = take(&item, STRIPS);
    let y_channel = inner_channel + take(&item, select(GROUPS * FILTERS, 1u, Y.channel == 1u));
    var image = item;
    item = 0u;
    if image >= launch.images {  // spares most calls a division by a variable
        item = image / launch.images;
        image -= item * launch.images;
    }
    if item >= launch.items {
        return;
    }

    let group = y_channel / FILTERS;
    let columns = column_phase(y_column % COLUMNS.phases);
    let left = columns.origin + y_column / COLUMNS.phases * COLUMNS.stride;
    let x_start = item * launch.first_step + image * X.outer + group * X.group;
    let w_start = item * launch.second_step + group * W.group + y_channel % FILTERS * W.outer;

    var sums: array<f32, STRIP>;
    for (var turn = 0u; turn < CHANNELS * TAP_BLOCKS * COLUMNS.phase_taps / TAP_COLUMNS; turn++) {
        var channel = turn;
        let first_column = take(&channel, COLUMNS.phase_taps / TAP_COLUMNS) * TAP_COLUMNS;
        let tap_block = take(&channel, TAP_BLOCKS);
        for (var c = 0u; c < TAP_COLUMNS; c++) {  // unrolled
            let column = left + (first_column + c) * COLUMNS.dilation;
            let span = load_span(x_start + channel * X.channel, rows, strip, tap_block, column);
            let w_column = columns.tap + (first_column + c) * COLUMNS.tap_step;
            for (var t = 0u; t < TAPS; t++) {  // unrolled
                let w_row = tap_row(rows, tap_block, t);
                let exists = (w_row < ROWS.taps) & (w_column < COLUMNS.taps);
                let weight = second_or_zero(w_start + weight_offset(channel, w_row, w_column), exists);
                for (var i = 0u; i < STRIP; i++) {  // unrolled
                    let value = select(0.0, span[i * OUTPUT_SPACING + t * TAP_SPACING], exists);
                    sums[i] = fma(value, weight, sums[i]);
                }
            }
        }
    }

    var own_bias = 0.0;
    if HAS_BIAS {
        own_bias = bias[item * launch.bias_step + y_channel];
    }
    let y_start = result_start(item, 0u) + image * Y.outer + y_channel * Y.channel + y_column * Y.column;
    for (var i = 0u; i < STRIP; i++) {  // unrolled
        let y_row = output_row(rows, strip, i);
        if y_row < ROWS.output {
            result[y_start + y_row * Y.row] = sums[i] + own_bias;
        }
    }
}
