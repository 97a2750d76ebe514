//! Makes a sample's stack: unwinds its native frames, names those of JIT-compiled code, and weaves an interpreter's in.
//!
//! An interpreted frame goes just inside the native frame of the evaluator that runs it, which is known by an address on
//! the stack.
//!
//! ```text
//! native        read  <  sock_recv  <  evaluator                     <  call  <  evaluator         <  main
//! woven         read  <  sock_recv  <  fetch  <  price  <  evaluator  <  call  <  app  <  evaluator  <  main
//! ```

use foldhash::HashMap;
use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::units::Nanos;
use slowcall_format::{ModuleId, Origin, StackFrame};

use super::interpreters::{AnchoredFrame, InterpreterReader};
use super::process_set::ProcessSet;
use crate::binaries::unwinder::{NativeFrame, UnwindCache};
use crate::image::ImageId;
use crate::kernel::UserStack;
use crate::runtimes::frames::SourceFrames;
use crate::runtimes::jit::{JitCompiler, SymbolFile};
use crate::runtimes::memory::MemoryView;

/// A process without a file of names is searched for one again after this long. For a jitdump, which is there from the
/// start or never, it is searched only once.
const SEARCH_AGAIN_AFTER: Nanos = Nanos(1_000_000_000);

struct JitSymbols {
    image: ImageId,
    file: Option<SymbolFile>,
    next_search: Nanos,
}

pub struct StackBuilder {
    unwind_cache: UnwindCache,
    pub interpreters: InterpreterReader,
    /// By process id.
    jit: HashMap<u32, JitSymbols>,
    /// What the user is to be told.
    notes: Vec<String>,
}

impl StackBuilder {
    pub fn new() -> Self {
        Self {
            unwind_cache: UnwindCache::new(),
            interpreters: InterpreterReader::new(),
            jit: HashMap::default(),
            notes: Vec::new(),
        }
    }

    /// Appends the frames of a timer sample, the innermost first.
    pub fn add_sampled(
        &mut self,
        image: &mut dyn ProcessSet,
        stack: &UserStack<'_>,
        source_frames: &SourceFrames,
        frames: &mut Vec<StackFrame>,
    ) {
        let space = image.address_space(stack.thread.pid);
        let (interpreter, [ip, _]) = (space.interpreter, stack.registers);
        if interpreter.is_some_and(|loaded| loaded.module == space.frame(LiveAddress(ip)).module) {
            self.interpreters.add_holder(stack.thread, stack.time);
        }
        let interpreted = interpreter.map(|_| self.interpreters.frames_at(stack.thread, stack.time));
        self.add_frames(image, stack, interpreted.as_deref().unwrap_or_default(), source_frames, frames);
    }

    /// Appends the frames of any stack, with these `interpreted` ones among them.
    pub fn add_frames(
        &mut self,
        image: &mut dyn ProcessSet,
        stack: &UserStack<'_>,
        interpreted: &[AnchoredFrame],
        source_frames: &SourceFrames,
        frames: &mut Vec<StackFrame>,
    ) {
        let space = image.address_space(stack.thread.pid);
        let (mut native, interpreter) = (space.unwind(stack, &mut self.unwind_cache), space.interpreter);
        // An interpreter's perf map would name its frames a second time.
        if interpreter.is_none() && native.iter().any(|native| native.frame.module == ModuleId::UNKNOWN) {
            self.name_compiled(image, stack, source_frames, &mut native);
        }
        // The outermost frames are dropped while they are in no known code, but the innermost always stays.
        while native.len() > 1 && native.pop_if(|native| native.frame.module == ModuleId::UNKNOWN).is_some() {}
        weave(&native, interpreted, interpreter.map(|loaded| loaded.module), frames);
    }

    /// Names the frames that are in no binary, and drops those of the compiler's own code.
    fn name_compiled(
        &mut self,
        image: &mut dyn ProcessSet,
        stack: &UserStack<'_>,
        source_frames: &SourceFrames,
        native: &mut Vec<NativeFrame>,
    ) {
        let (pid, compiler) = (stack.thread.pid, image.address_space(stack.thread.pid).jit);
        let Some(process) = image.process(pid) else { return };
        let unsearched = || JitSymbols { image: image.id(), file: None, next_search: Nanos(0) };
        let symbols = self.jit.entry(pid).or_insert_with(unsearched);
        if symbols.image != image.id() {
            *symbols = unsearched();
        }
        if symbols.file.is_none() && symbols.next_search <= stack.time {
            let is_first = std::mem::replace(&mut symbols.next_search, stack.time + SEARCH_AGAIN_AFTER) == Nanos(0);
            symbols.file = SymbolFile::find(process, is_first).and_then(|mut file| {
                if let Some((JitCompiler { name_check: Some(source), .. }, bias)) = compiler {
                    file.check = Some((source.open)(
                        &mut MemoryView::new(process),
                        source.tables.map(|table| bias.live(table).0),
                    )?);
                }
                Some(file)
            });
            if let Some((JitCompiler { language, advice, .. }, _)) =
                compiler.filter(|_| is_first && symbols.file.is_none())
            {
                self.notes.push(format!("{language} functions have no names; to get them, {}", advice(pid)));
            }
        }
        let JitCompiler { language, function, .. } = compiler.map_or(JitCompiler::ANY, |(compiler, _)| compiler);
        let mut is_innermost = true;
        native.retain_mut(|native| {
            let must_stay = std::mem::take(&mut is_innermost);
            let Some(file) = symbols.file.as_mut().filter(|_| native.frame.module == ModuleId::UNKNOWN) else {
                return true;
            };
            match file.name(process, native.address.0, stack.time).map(|name| name.map(function)) {
                Some(Some(Some(function))) => {
                    native.frame = source_frames.frame(language, Origin::Jit, function).unwrap_or(native.frame)
                }
                Some(Some(None)) => return must_stay,
                Some(None) => {}
                None => {
                    (symbols.file, symbols.next_search) = (None, Nanos(u64::MAX));
                    self.notes.push(format!(
                        "the perf map or jitdump of process {pid} is damaged or too large, and is not read"
                    ));
                }
            }
            true
        });
    }

    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    /// Drops what is known of the processes that have ended.
    pub fn retain(&mut self, is_live: impl Fn(u32) -> bool) {
        self.jit.retain(|&pid, _| is_live(pid));
        self.interpreters.retain(is_live);
    }
}

/// Appends both kinds of frame, the innermost first. `interpreter` is the module of the evaluators. An interpreted frame is
/// left out, with those inside it, unless the native stack has an evaluator where it says.
fn weave(
    native: &[NativeFrame],
    interpreted: &[AnchoredFrame],
    interpreter: Option<ModuleId>,
    frames: &mut Vec<StackFrame>,
) {
    let host = |frame: &AnchoredFrame| native.partition_point(|native| native.sp <= frame.anchor).checked_sub(1);
    // The last native frame stands for all that the copy of the stack did not reach.
    let fits = |frame: &AnchoredFrame| {
        host(frame).is_some_and(|host| host + 1 == native.len() || Some(native[host].frame.module) == interpreter)
    };
    let mut rest = &interpreted[interpreted.iter().rposition(|frame| !fits(frame)).map_or(0, |last| last + 1)..];
    for (index, own) in native.iter().enumerate() {
        let is_evaluator = Some(own.frame.module) == interpreter && index + 1 < native.len();
        let inside = rest.iter().take_while(|frame| is_evaluator && host(frame) == Some(index)).count();
        frames.extend(rest.split_off(..inside).into_iter().flatten().map(|inner| inner.frame).chain([own.frame]));
    }
    frames.extend(rest.iter().map(|outer| outer.frame));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interpreted_frames_go_where_their_evaluators_are_or_nowhere() {
        let (interpreter, library) = (ModuleId(0), ModuleId(1));
        let native = [(library, 100), (interpreter, 200), (library, 300), (interpreter, 400), (library, 500)];
        let native = native.map(|(module, sp)| NativeFrame {
            frame: StackFrame { module, address: sp },
            address: LiveAddress(0),
            sp,
        });
        // Each frame's number is its stack pointer, or its anchor.
        let woven = |anchors: &[u64]| {
            let anchored =
                |&anchor| AnchoredFrame { frame: StackFrame { module: ModuleId(2), address: anchor }, anchor };
            let mut frames = Vec::new();
            weave(&native, &Vec::from_iter(anchors.iter().map(anchored)), Some(interpreter), &mut frames);
            Vec::from_iter(frames.iter().map(|frame| frame.address))
        };
        assert_eq!(woven(&[210, 210, 410, 900]), [100, 210, 210, 200, 300, 410, 400, 500, 900]);
        assert_eq!(woven(&[50, 410]), [100, 200, 300, 410, 400, 500]);
        assert_eq!(woven(&[210, 310, 410]), [100, 200, 300, 410, 400, 500]);
    }
}
