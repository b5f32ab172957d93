//! Printing where a request's time went.

use std::cmp::Reverse;
use std::io::{Write, stdout};

use anyhow::Result;
use rushlight::OpTime;
use serde_json::{Value, json};

fn gflops(op: &OpTime) -> f64 {
    op.flops / op.time.as_secs_f64().max(1e-9) / 1e9
}

fn gigabytes_per_second(op: &OpTime) -> f64 {
    op.bytes / op.time.as_secs_f64().max(1e-9) / 1e9
}

pub fn op_json(op: &OpTime) -> Value {
    json!({
        "op": op.name,
        "calls": op.calls,
        "seconds": op.time.as_secs_f64(),
        "gflops": gflops(op),
        "gb_per_s": gigabytes_per_second(op),
    })
}

/// Sums the ops whose names start with the same word, whatever their shapes. The slowest is first.
pub fn totals_by_kind(ops: &[OpTime]) -> Vec<OpTime> {
    let mut totals: Vec<OpTime> = Vec::new();
    for op in ops {
        let kind = op.name.split(' ').next().unwrap_or_default();
        if let Some(total) = totals.iter_mut().find(|total| total.name == kind) {
            total.calls += op.calls;
            total.time += op.time;
            total.flops += op.flops;
            total.bytes += op.bytes;
        } else {
            let mut total = op.clone();
            total.name = kind.into();
            totals.push(total);
        }
    }
    totals.sort_by_key(|total| Reverse(total.time));
    totals
}

pub fn print_op_table(ops: &[OpTime]) -> Result<()> {
    let mut out = stdout();
    writeln!(
        out,
        "\n{:>9} {:>6} {:>8} {:>7}  op",
        "seconds", "calls", "GFLOP/s", "GB/s"
    )?;
    for op in ops {
        let seconds = op.time.as_secs_f64();
        let rate = if op.flops > 0.0 {
            format!("{:.0}", gflops(op))
        } else {
            "-".into()
        };
        let bandwidth = gigabytes_per_second(op);
        let OpTime { calls, name, .. } = op;
        writeln!(
            out,
            "{seconds:>9.5} {calls:>6} {rate:>8} {bandwidth:>7.1}  {name}"
        )?;
    }
    Ok(())
}
