// The sum over a workgroup of 64 threads, through workgroup memory.
var<workgroup> terms: array<f32, 64>;

fn workgroup_sum(term: f32, thread: u32) -> f32 {
    terms[thread] = term;
    workgroupBarrier();
    var sum = 0.0;
    for (var i = 0u; i < 8u; i++) {
        sum += terms[thread % 8u + 8u * i];
    }
    workgroupBarrier();
    terms[thread] = sum;
    workgroupBarrier();
    sum = 0.0;
    for (var i = 0u; i < 8u; i++) {
        sum += terms[i];
    }
    workgroupBarrier();
    return sum;
}
