//! Asking the system for a hybrid processor's performance cores. It is only a request, so failures
//! are ignored.

/// Called on each of a pool's threads, with its index. Those beyond the number of performance cores
/// may run anywhere.
#[cfg(target_os = "linux")]
pub(super) fn prefer_performance_cores(index: usize) {
    use std::mem::zeroed;

    let read = |path: &str| std::fs::read_to_string(format!("/sys/devices/{path}")).ok();
    // SAFETY: a set of zeros is empty, each CPU is within a set, and the calls get the sets' size.
    unsafe {
        let mut allowed: libc::cpu_set_t = zeroed();
        libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed);
        let allowed = (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &allowed));
        let cpus = performance_cpus(&Vec::from_iter(allowed), read);
        if index < count_cores(&cpus, read) {
            let mut set: libc::cpu_set_t = zeroed();
            cpus.iter().for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
            libc::sched_setaffinity(0, size_of_val(&set), &set);
        }
    }
}

/// Those of `allowed` that are not efficiency cores, or none if all are alike. `read` gives a file
/// under `/sys/devices`.
#[cfg(target_os = "linux")]
fn performance_cpus(allowed: &[usize], read: impl Fn(&str) -> Option<String>) -> Vec<usize> {
    let intel_performance_cpus = read("cpu_core/cpus");
    let capacity = |cpu: usize| match &intel_performance_cpus {
        Some(list) => usize::from(is_listed(list, cpu)),
        None => read(&format!("system/cpu/cpu{cpu}/cpu_capacity"))
            .and_then(|text| text.trim().parse().ok())
            .unwrap_or(0),
    };
    let least = allowed.iter().map(|&cpu| capacity(cpu)).min();
    // Cores of one kind may differ by a little, in their clocks.
    let is_faster = |&cpu: &usize| Some(capacity(cpu)) > least.map(|least| least + least / 5);
    allowed.iter().copied().filter(is_faster).collect()
}

/// `list` is as in `0-7,16`.
#[cfg(target_os = "linux")]
fn is_listed(list: &str, cpu: usize) -> bool {
    list.trim().split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let bounds = first.parse().ok().zip(last.parse().ok());
        bounds.is_some_and(|(first, last)| (first..=last).contains(&cpu))
    })
}

/// Hardware threads that share a core count once.
#[cfg(target_os = "linux")]
fn count_cores(cpus: &[usize], read: impl Fn(&str) -> Option<String>) -> usize {
    let core = |cpu| {
        read(&format!(
            "system/cpu/cpu{cpu}/topology/thread_siblings_list"
        ))
    };
    let cores = cpus.iter().map(|cpu| core(cpu).unwrap_or(cpu.to_string()));
    std::collections::HashSet::<String>::from_iter(cores).len()
}

/// The scheduler fills the performance cores first for this class of service.
#[cfg(target_vendor = "apple")]
pub(super) fn prefer_performance_cores(_: usize) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_USER_INITIATED, 0) };
}

/// The scheduler fills the performance cores first for a thread that opts out of power throttling.
#[cfg(windows)]
pub(super) fn prefer_performance_cores(_: usize) {
    use windows_sys::Win32::System::Threading::*;

    let state = THREAD_POWER_THROTTLING_STATE {
        Version: THREAD_POWER_THROTTLING_CURRENT_VERSION,
        ControlMask: THREAD_POWER_THROTTLING_EXECUTION_SPEED,
        StateMask: 0,
    };
    let size = size_of_val(&state) as u32;
    let state = std::ptr::from_ref(&state).cast();
    // SAFETY: the state has the type and the size that this class of information asks for.
    unsafe { SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, state, size) };
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple", windows)))]
pub(super) fn prefer_performance_cores(_: usize) {}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::{count_cores, performance_cpus};

    fn cpu_of(path: &str) -> Option<usize> {
        let rest = path.strip_prefix("system/cpu/cpu")?;
        rest.split('/').next()?.parse().ok()
    }

    #[test]
    fn intels_performance_cores_count_once_and_only_if_they_are_allowed() {
        let read = |path: &str| match cpu_of(path) {
            None => Some("0-3,6\n".into()),
            Some(cpu) => Some(format!("{}-{}\n", cpu & !1, cpu | 1)),
        };
        let cpus = performance_cpus(&[0, 1, 2, 4, 5, 6], read);
        assert_eq!(cpus, [0, 1, 2, 6]);
        assert_eq!(count_cores(&cpus, read), 3);
        assert_eq!(performance_cpus(&[4, 5], read), [0; 0]);
    }

    #[test]
    fn capacities_set_apart_only_the_little_cores() {
        let with = |capacities: [u32; 4]| {
            performance_cpus(&[0, 1, 2, 3], |path| {
                Some(capacities[cpu_of(path)?].to_string())
            })
        };
        assert_eq!(with([380, 380, 870, 1024]), [2, 3]);
        assert_eq!(with([1024, 990, 1005, 1024]), [0; 0]);
        assert_eq!(performance_cpus(&[0, 1], |_| None), [0; 0]);
    }
}
