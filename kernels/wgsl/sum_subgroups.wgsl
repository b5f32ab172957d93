// The sum over a workgroup of 64 threads, within each subgroup first. It assumes nothing of their
// sizes or members.
var<workgroup> terms: array<f32, 64>;

fn workgroup_sum(term: f32, thread: u32) -> f32 {
    let sum = subgroupAdd(term);
    let members = subgroupAdd(1u);
    if members == 64u {
        return sum;
    }
    terms[thread] = select(0.0, sum, thread == subgroupMin(thread));
    workgroupBarrier();
    var share = 0.0;
    for (var i = subgroupExclusiveAdd(1u); i < 64u; i += members) {
        share += terms[i];
    }
    workgroupBarrier();
    return subgroupAdd(share);
}
