// Adds the slices of a result, which lie one after another in `first`, in a fixed order.
//
// `launch.lanes` threads, a power of two, share each element. Each sums every so many slices, and
// a tree in workgroup memory joins their sums.

var<workgroup> sums: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let size = launch.items * launch.result_step;
    let width = THREADS / launch.lanes;
    let element = workgroup_number(id, grid) * width + thread % width;

    var sum = 0.0;
    if element < size {
        for (var slice = thread / width; slice < launch.slices; slice += launch.lanes) {
            sum += first[slice * size + element];
        }
    }
    for (var half = THREADS / 2u; half >= width; half /= 2u) {
        if thread >= half && thread < 2u * half {
            sums[thread] = sum;
        }
        workgroupBarrier();
        if thread < half {
            sum += sums[thread + half];
        }
    }
    if thread < width && element < size {
        result[element] = sum + select(0.0, result[element], launch.accumulates != 0u);
    }
}
