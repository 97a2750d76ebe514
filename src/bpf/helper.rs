//! The functions that a program can call.

use aya_obj::generated::bpf_func_id::{self, *};

use super::{Result, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Helper {
    Lookup,
    Update,
    Delete,
    Output,
    Reserve,
    Submit,
    Discard,
    Read,
    ReadText,
    /// By the clock's id.
    Time(i32),
    Random,
    Cpu,
    Ids,
    User,
    Name,
    Print,
    PrintArray,
    Snapshot,
    /// These stand in for the functions of libbpf's `usdt.bpf.h`.
    Argument,
    ArgumentCount,
    Cookie,
}

/// The number that `slowcall.bpf.h` gives `slowcall_snapshot`.
const SNAPSHOT: i32 = 0x736c_6f77;
const USDT: [(&str, Helper); 3] = [
    ("bpf_usdt_arg", Helper::Argument),
    ("bpf_usdt_arg_cnt", Helper::ArgumentCount),
    ("bpf_usdt_cookie", Helper::Cookie),
];

impl Helper {
    /// The number of the helper that takes the place of a function of the object.
    pub(super) fn instead_of(function: &str) -> Option<i32> {
        USDT.iter().position(|(name, _)| *name == function).map(|place| SNAPSHOT + 1 + place as i32)
    }

    pub(super) fn numbered(number: i32) -> Result<Self> {
        if !(1..__BPF_FUNC_MAX_ID as i32).contains(&number) {
            let own = [Self::Snapshot]
                .into_iter()
                .chain(USDT.map(|(_, helper)| helper))
                .zip(SNAPSHOT..)
                .find(|&(_, own)| own == number);
            return own.map_or_else(
                || refuse(format!("calls helper {number}, which doesn't exist")),
                |(helper, _)| Ok(helper),
            );
        }
        // SAFETY: the enum is a `u32`, and has every number up to its last.
        #[allow(unsafe_code)]
        let id = unsafe { std::mem::transmute::<u32, bpf_func_id>(number as u32) };
        Ok(match id {
            BPF_FUNC_map_lookup_elem => Self::Lookup,
            BPF_FUNC_map_update_elem => Self::Update,
            BPF_FUNC_map_delete_elem => Self::Delete,
            BPF_FUNC_ringbuf_output => Self::Output,
            BPF_FUNC_ringbuf_reserve => Self::Reserve,
            BPF_FUNC_ringbuf_submit => Self::Submit,
            BPF_FUNC_ringbuf_discard => Self::Discard,
            BPF_FUNC_probe_read | BPF_FUNC_probe_read_user | BPF_FUNC_probe_read_kernel | BPF_FUNC_copy_from_user => {
                Self::Read
            }
            BPF_FUNC_probe_read_str | BPF_FUNC_probe_read_user_str | BPF_FUNC_probe_read_kernel_str => Self::ReadText,
            BPF_FUNC_ktime_get_ns => Self::Time(libc::CLOCK_MONOTONIC),
            BPF_FUNC_ktime_get_coarse_ns => Self::Time(libc::CLOCK_MONOTONIC_COARSE),
            BPF_FUNC_ktime_get_boot_ns => Self::Time(libc::CLOCK_BOOTTIME),
            BPF_FUNC_get_prandom_u32 => Self::Random,
            BPF_FUNC_get_smp_processor_id => Self::Cpu,
            BPF_FUNC_get_current_pid_tgid => Self::Ids,
            BPF_FUNC_get_current_uid_gid => Self::User,
            BPF_FUNC_get_current_comm => Self::Name,
            BPF_FUNC_trace_printk => Self::Print,
            BPF_FUNC_trace_vprintk => Self::PrintArray,
            _ => {
                return refuse(format!(
                    "calls {}, a helper that slowcall doesn't have",
                    format!("{id:?}").replace("BPF_FUNC", "bpf")
                ));
            }
        })
    }

    /// Whether its first argument is a map.
    pub fn takes_map(self) -> bool {
        self <= Self::Reserve
    }

    /// Whether it reads the traced program's memory.
    pub fn reads(self) -> bool {
        matches!(self, Self::Read | Self::ReadText | Self::Print | Self::PrintArray | Self::Argument)
    }
}
