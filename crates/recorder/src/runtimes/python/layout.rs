//! The offsets of the fields that are read, from each version's headers in `Include/internal`.
//!
//! From 3.13, `_PyRuntime` begins with a table of them, `_Py_DebugOffsets`, since they may change within a version. Only
//! where each is in that table is built in.

use crate::runtimes::memory::MemoryView;

const COOKIE: u64 = u64::from_le_bytes(*b"xdebugpy");
/// No structure that is read is larger.
const MAX_OFFSET: u64 = 1 << 20;

/// `struct _gil_runtime_state`, which is the same in all versions.
pub(super) mod gil {
    pub const LAST_HOLDER: u64 = 8;
    pub const LOCKED: u64 = 16;
    pub const SIZE: u64 = 208;
}

/// Objects, which are the same in all versions too.
pub(super) mod object {
    pub const TYPE: u64 = 8;
    pub const TYPE_NAME: u64 = 24;
    /// Of `bytes` and of `str`.
    pub const LENGTH: u64 = 16;
    pub const BYTES: u64 = 32;
    pub const STR_STATE: u64 = 32;
}

/// The counts of collections lie just before the flag that says that one is running, and take this many bytes.
pub(super) const GC_STATS_SIZE: u64 = 72;

#[derive(Clone, Copy)]
pub(super) enum GilPlace {
    InRuntime(u64),
    /// The interpreter has a pointer to it at this offset.
    OfInterpreter(u64),
}

/// How to tell where on the native stack the evaluator is that runs a frame.
#[derive(Clone, Copy)]
pub(super) enum Entries {
    /// Each evaluator has a `_PyCFrame` there, with a pointer to the one before. The first frame that it ran has a flag.
    Flagged { is_entry: u64, previous_cframe: u64 },
    /// Each evaluator has a frame of its own there, whose owner is this one or a later one in the enum.
    OnStack { owner: u64, first_owner: u8 },
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub first_interpreter: u64,
    pub next_interpreter: u64,
    pub first_thread: u64,
    pub gc_collecting: u64,
    pub gil: GilPlace,
    pub next_thread: u64,
    pub native_thread_id: u64,
    /// The offset of the thread's pointer to its `_PyCFrame`, in the versions in which that has the current frame.
    pub cframe: Option<u64>,
    pub current_frame: u64,
    pub previous_frame: u64,
    pub code: u64,
    pub instruction: u64,
    pub entries: Entries,
    pub file_name: u64,
    pub qualified_name: u64,
    pub line_table: u64,
    pub first_line: u64,
    pub instructions: u64,
    /// Where the characters of a `str` begin, if they are ASCII and otherwise.
    pub characters: [u64; 2],
}

const PYTHON_3_11: Layout = Layout {
    first_interpreter: 40,
    next_interpreter: 0,
    first_thread: 16,
    gc_collecting: 848,
    gil: GilPlace::InRuntime(360),
    next_thread: 8,
    native_thread_id: 160,
    cframe: Some(56),
    current_frame: 8,
    previous_frame: 48,
    code: 32,
    instruction: 56,
    entries: Entries::Flagged { is_entry: 68, previous_cframe: 16 },
    file_name: 112,
    qualified_name: 128,
    line_table: 136,
    first_line: 72,
    instructions: 184,
    characters: [48, 72],
};

const PYTHON_3_12: Layout = Layout {
    first_thread: 72,
    gc_collecting: 312,
    gil: GilPlace::OfInterpreter(384),
    native_thread_id: 144,
    current_frame: 0,
    previous_frame: 8,
    code: 0,
    entries: Entries::OnStack { owner: 70, first_owner: 3 },
    first_line: 68,
    instructions: 192,
    characters: [40, 56],
    ..PYTHON_3_11
};

impl Layout {
    /// `runtime` is the address of `_PyRuntime`. None if its table of offsets is not what the version has.
    pub fn of(minor: u8, runtime: u64, memory: &mut MemoryView<'_>) -> Option<Self> {
        let column = match minor {
            11 => return Some(PYTHON_3_11),
            12 => return Some(PYTHON_3_12),
            13 => 0,
            14 => 1,
            _ => return None,
        };
        let (version, is_free_threaded) = (memory.word(runtime, 8)?, memory.word(runtime, 16)? != 0);
        // A prerelease's table may differ.
        let is_final = version >> 16 == 0x300 + u64::from(minor) && version & 0xf0 == 0xf0;
        (memory.word(runtime, 0)? == COOKIE && is_final && !is_free_threaded).then_some(())?;
        // Takes the entry's place in the tables of 3.13 and 3.14.
        let mut entry = |places: [u64; 2]| memory.word(runtime, places[column]).filter(|&offset| offset < MAX_OFFSET);
        Some(Self {
            first_interpreter: entry([40, 40])?,
            next_interpreter: entry([64, 64])?,
            first_thread: entry([72, 72])?,
            gc_collecting: entry([80, 88])? + entry([576, 656])?,
            gil: GilPlace::OfInterpreter(entry([112, 120])?),
            next_thread: entry([168, 192])?,
            native_thread_id: entry([200, 224])?,
            cframe: None,
            current_frame: entry([184, 208])?,
            previous_frame: entry([232, 256])?,
            code: entry([240, 264])?,
            instruction: entry([248, 272])?,
            entries: Entries::OnStack { owner: entry([264, 288])?, first_owner: 3 },
            file_name: entry([280, 320])?,
            qualified_name: entry([296, 336])?,
            line_table: entry([304, 344])?,
            first_line: entry([312, 352])?,
            instructions: entry([344, 384])?,
            characters: PYTHON_3_12.characters,
        })
    }
}
