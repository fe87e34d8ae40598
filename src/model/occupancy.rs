//! Whether another process is computing on a GPU. wgpu cannot tell, so NVML or the kernel's DRM accounting is asked.

use std::path::Path;

use nvml_wrapper::Nvml;

use crate::files;

/// More memory in use than this means a job that cannot be seen, as from inside a container.
const IDLE_MEMORY_BYTES: u64 = 1536 << 20;

/// A card, by its PCI address.
pub struct Card {
    address: String,
    nvml: Option<Nvml>,
}

impl Card {
    pub fn at(address: &str) -> Self {
        Self { address: address.to_owned(), nvml: Nvml::init().ok() }
    }

    fn nvidia(&self) -> Option<nvml_wrapper::Device<'_>> {
        self.nvml.as_ref()?.device_by_pci_bus_id(self.address.as_str()).ok()
    }

    /// Bytes in use and bytes free.
    pub fn memory(&self) -> Option<(u64, u64)> {
        if let Some(device) = self.nvidia() {
            return device.memory_info().ok().map(|memory| (memory.used, memory.free));
        }
        let read = |name: &str| {
            files::read_text(&Path::new("/sys/bus/pci/devices").join(&self.address).join(name))
                .ok()?
                .trim()
                .parse::<u64>()
                .ok()
        };
        let used = read("mem_info_vram_used")?;
        Some((used, read("mem_info_vram_total")?.saturating_sub(used)))
    }

    /// How many other processes compute on it; none if that cannot be known.
    pub fn others(&self) -> Option<usize> {
        match self.nvidia() {
            Some(device) => Some(
                device
                    .running_compute_processes()
                    .ok()?
                    .iter()
                    .filter(|process| process.pid != std::process::id())
                    .count(),
            ),
            None => drm_clients(Path::new("/proc"), &self.address),
        }
    }

    pub fn is_idle(&self) -> Option<bool> {
        if self.memory().is_some_and(|(used, _)| used > IDLE_MEMORY_BYTES) {
            Some(false)
        } else {
            self.others().map(|count| count == 0)
        }
    }
}

/// Counts the processes that have used the card's compute engines, or hold ROCm's device open.
/// Unknown if a process cannot be looked into, or if the driver does not report even our own use.
fn drm_clients(proc: &Path, address: &str) -> Option<usize> {
    let (mut count, mut reported) = (0, false);
    for process in files::children(proc) {
        let Ok(pid) = files::name(&process).parse::<u32>() else { continue };
        let handles = match process.join("fd").read_dir() {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => return None,
            handles => handles.into_iter().flatten().flatten(),
        };
        let mut computes = false;
        for handle in handles {
            let target = handle.path().read_link().unwrap_or_default();
            computes |= target == Path::new("/dev/kfd");
            if target.starts_with("/dev/dri") {
                let about = files::read_text(&process.join("fdinfo").join(handle.file_name())).unwrap_or_default();
                let field =
                    |key: &str| about.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
                if field("drm-pdev:") == Some(address) {
                    reported = true;
                    computes |= ["drm-engine-compute:", "drm-cycles-ccs:"]
                        .iter()
                        .any(|key| field(key).is_some_and(|used| used != "0"));
                }
            }
        }
        count += usize::from(computes && pid != std::process::id());
    }
    (reported || count > 0).then_some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_compute_clients_of_this_card_count() {
        let proc = tempfile::tempdir().unwrap();
        // The keys are those of the kernel's drm-usage-stats document.
        let client = |pid: u32, about: &str| {
            let process = proc.path().join(pid.to_string());
            std::fs::create_dir_all(process.join("fd")).unwrap();
            std::fs::create_dir_all(process.join("fdinfo")).unwrap();
            std::os::unix::fs::symlink("/dev/dri/renderD128", process.join("fd/5")).unwrap();
            std::fs::write(process.join("fdinfo/5"), about).unwrap();
        };
        client(4_000_001, "drm-pdev:\t0000:04:00.0\ndrm-engine-compute:\t900 ns\n");
        assert_eq!(drm_clients(proc.path(), "0000:03:00.0"), None);
        client(4_000_002, "drm-pdev:\t0000:03:00.0\ndrm-engine-gfx:\t700 ns\ndrm-engine-compute:\t0 ns\n");
        assert_eq!(drm_clients(proc.path(), "0000:03:00.0"), Some(0));
        client(4_000_003, "drm-pdev:\t0000:03:00.0\ndrm-engine-compute:\t900 ns\n");
        assert_eq!(drm_clients(proc.path(), "0000:03:00.0"), Some(1));
    }
}
