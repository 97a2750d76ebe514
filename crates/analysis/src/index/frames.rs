//! Symbolizes the frames of sampled stacks, and merges a stack with the kept calls around it into one path.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use slowcall_format::base::text::unnamed_function;
use slowcall_format::{FrameSymbol, Module, ModuleId, Origin, Recording, StackFrame};

use super::functions::{FunctionInfo, FunctionKey, FunctionTable};

/// An index into a [`FrameTable`]'s names. A function of the [`FunctionTable`] has the number of its [`FunctionKey`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NameId(u32);

/// Identifies a function across recordings.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QualifiedName {
    pub function: String,
    pub module: String,
    pub origin: Origin,
}

/// One function on a path of calls, and a source line in it.
#[derive(Clone, Debug)]
pub struct PathFrame {
    pub name: NameId,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    /// See [`FrameSymbol::library`].
    pub is_library: bool,
}

pub struct FrameTable {
    /// By [`NameId`].
    names: Vec<QualifiedName>,
    /// By [`FunctionKey`]: the function, at its first line.
    starts: Vec<PathFrame>,
    /// By [`FunctionKey`]: whether the function was retired or light, so that it may be on a stack without a kept call.
    is_unseen: Vec<bool>,
    /// For each frame of a stack: the function that has its code, and then the functions that are inlined there.
    symbolized: HashMap<StackFrame, Vec<PathFrame>>,
    /// The frames whose functions have no name.
    unnamed: HashSet<StackFrame>,
    /// The modules of interpreted and JIT-compiled code.
    source_modules: Vec<ModuleId>,
}

const KERNEL: &str = "[kernel]";
const UNKNOWN: StackFrame = StackFrame { module: ModuleId::UNKNOWN, address: 0 };

impl FrameTable {
    pub fn new(recording: &Recording, functions: &FunctionTable) -> Self {
        Self::of(&recording.modules, &recording.frame_symbols, &Vec::from_iter(functions.iter()))
    }

    pub fn of(
        modules: &BTreeMap<ModuleId, Module>,
        frame_symbols: &HashMap<StackFrame, FrameSymbol>,
        functions: &[&FunctionInfo],
    ) -> Self {
        let qualified = |info: &FunctionInfo| QualifiedName {
            function: info.name.clone(),
            module: info.module.clone(),
            origin: info.origin,
        };
        let mut names: Vec<_> = functions.iter().copied().map(qualified).collect();
        let start = |(name, info): (u32, &FunctionInfo)| PathFrame {
            name: NameId(name),
            file: info.file.as_deref().map(Into::into),
            line: info.line,
            is_library: false,
        };
        let mut ids: HashMap<_, _> =
            names.iter().cloned().zip((0..).map(NameId)).filter(|_| !frame_symbols.is_empty()).collect();
        let mut intern = |function: String, module: &str, origin| {
            *ids.entry(QualifiedName { function, module: module.into(), origin }).or_insert_with_key(|name| {
                names.push(name.clone());
                NameId(names.len() as u32 - 1)
            })
        };
        let mut symbolized = HashMap::new();
        for (module, name) in [
            (ModuleId::VDSO, "[vdso]"),
            (ModuleId::PROBES, "[slowcall's probes]"),
            (ModuleId::UNKNOWN, "[unknown code]"),
        ] {
            symbolized.insert(
                StackFrame { module, address: 0 },
                vec![PathFrame {
                    name: intern(name.into(), "", Origin::Native),
                    file: None,
                    line: None,
                    is_library: false,
                }],
            );
        }
        for FrameSymbol { frame, function, name, lines, library, .. } in frame_symbols.values() {
            let module = modules.get(&frame.module).map_or(KERNEL, |module| &module.name);
            let origin = modules.get(&frame.module).map(|module| module.origin).unwrap_or_default();
            let own = name.clone().unwrap_or_else(|| unnamed_function(module, *function));
            let inlined =
                lines.iter().rev().skip(1).map(|line| line.function.clone().unwrap_or_else(|| "[inlined]".into()));
            let lines =
                lines.iter().rev().map(|line| (line.file.as_deref().map(Into::into), line.line)).chain([(None, None)]);
            let all = std::iter::once(own).chain(inlined).zip(lines);
            symbolized.insert(
                *frame,
                all.map(|(name, (file, line))| PathFrame {
                    name: intern(name, module, origin),
                    file,
                    line,
                    is_library: *library,
                })
                .collect(),
            );
        }
        Self {
            names,
            starts: (0..).zip(functions.iter().copied()).map(start).collect(),
            is_unseen: functions.iter().copied().map(|info| info.stats.has_unseen_calls()).collect(),
            symbolized,
            unnamed: frame_symbols.values().filter(|it| it.name.is_none()).map(|it| it.frame).collect(),
            source_modules: modules.values().filter(|it| !it.origin.is_native()).map(|it| it.id).collect(),
        }
    }

    fn start_of(&self, function: FunctionKey) -> &PathFrame {
        &self.starts[function.0 as usize]
    }

    /// The function that has the frame's code, and then the functions that are inlined there. It is never empty.
    pub fn symbolize(&self, frame: StackFrame) -> &[PathFrame] {
        self.symbolized.get(&frame).unwrap_or_else(|| &self.symbolized[&UNKNOWN])
    }

    pub fn name(&self, name: NameId) -> &QualifiedName {
        &self.names[name.0 as usize]
    }

    /// The names of a stack's functions, with the inlined ones, the innermost first.
    pub fn names<'a>(&'a self, stack: &'a [StackFrame]) -> impl Iterator<Item = &'a str> {
        let frames = stack.iter().flat_map(|&frame| self.symbolize(frame).iter().rev());
        frames.map(|frame| self.name(frame.name).function.as_str())
    }

    /// The path of a stack that has interpreted or JIT-compiled frames, the outermost first. It has those, from the user's
    /// own on, and then the native functions that the innermost has called. The other native frames are the runtime's machinery,
    /// as are its own that have no name.
    /// None if the stack is all native.
    pub fn source_path(&self, stack: &[StackFrame]) -> Option<Vec<PathFrame>> {
        let stack = &stack[stack.iter().take_while(|frame| frame.module == ModuleId::KERNEL).count()..];
        let is_native = |frame: &&StackFrame| !self.source_modules.contains(&frame.module);
        let (inner, outer) = stack.split_at(stack.iter().position(|frame| !is_native(&frame))?);
        let runtime = outer.iter().find(is_native).map(|frame| frame.module);
        let is_telling = |frame: &&StackFrame| Some(frame.module) != runtime || !self.unnamed.contains(frame);
        let kept = inner.iter().filter(is_telling).chain(outer.iter().filter(|frame| !is_native(frame)));
        let mut path = Vec::from_iter(kept.rev().flat_map(|&frame| self.symbolize(frame)).cloned());
        let first_own = path
            .iter()
            .take_while(|frame| !self.name(frame.name).origin.is_native())
            .position(|frame| !frame.is_library);
        path.drain(..first_own.unwrap_or(0));
        Some(path)
    }

    /// Merges the kept calls that were open at some moment with the stack that was sampled then, into one path, the
    /// outermost function first. `calls` and `stack` come the innermost first. If `head` is given, the path begins with
    /// `calls[head]`.
    ///
    /// Each source has functions that the other lacks. The stack has the retired, short and inlined functions. The
    /// calls have the functions that left the stack by a tail call, or that lie beyond the end of the stack's copy.
    /// Each call is matched to the next frame of its function, and the other frames are filled in around the matches.
    ///
    /// ```text
    ///  calls      stack        path
    ///  loop ----- loop         loop
    ///             dispatch                 retired, and left out: it may be `command`'s caller or its callee
    ///  command                 command     it made a tail call, so it has no frame
    ///  generic -- generic      generic
    ///             free         free        retired, and within the last match for certain
    /// ```
    pub fn merge_stack(&self, calls: &[FunctionKey], head: Option<usize>, stack: &[StackFrame]) -> Vec<PathFrame> {
        let frames: Vec<&[PathFrame]> =
            stack.iter().filter(|frame| frame.module != ModuleId::KERNEL).map(|&frame| self.symbolize(frame)).collect();
        // For each call, the index of its frame, if it has one.
        let mut next = 0;
        let find_frame = |function: &FunctionKey| {
            let found = next + frames[next..].iter().position(|frame| frame[0].name == NameId(function.0))?;
            next = found + 1;
            Some(found)
        };
        let matches: Vec<Option<usize>> = calls.iter().map(find_frame).collect();
        let path_calls = head.map_or(calls.len(), |head| head + 1);

        // `frames[..remaining]` are the frames that can still go on the path. With a head, they end before the frame of
        // the head's nearest matched caller, or earlier at a retired function, which may lie on either side of a head
        // that has no frame. If no caller has a match, only the frames up to the outermost match are known to be
        // inside.
        let after_outermost_match =
            || matches[..path_calls].iter().flatten().next_back().map_or(frames.len().min(1), |frame| frame + 1);
        let is_unseen = |frame: &usize| self.is_unseen.get(frames[*frame][0].name.0 as usize) == Some(&true);
        let before_caller = |&caller: &usize| (after_outermost_match()..caller).find(is_unseen).unwrap_or(caller);
        let mut remaining = match head {
            Some(_) => matches[path_calls..].iter().flatten().next().map_or_else(after_outermost_match, before_caller),
            None => frames.len(),
        };

        let mut path = Vec::new();
        for (index, (&function, &matched)) in calls.iter().zip(&matches).enumerate().take(path_calls).rev() {
            match matched {
                Some(frame) => {
                    let between = if Some(index) == head { &[] } else { &frames[frame + 1..remaining] };
                    path.extend(between.iter().rev().copied().flatten().cloned());
                    let has_lines = frames[frame][0].file.is_some();
                    path.extend_from_slice(if has_lines {
                        frames[frame]
                    } else {
                        std::slice::from_ref(self.start_of(function))
                    });
                    remaining = frame;
                }
                None => {
                    path.push(self.start_of(function).clone());
                    // Between a matched caller and a matched callee, leave out the frames from a retired one outwards.
                    let has_caller = matches[index..].iter().any(Option::is_some);
                    if let Some(callee) = matches[..index].iter().flatten().next_back().filter(|_| has_caller) {
                        remaining = (callee + 1..remaining).find(is_unseen).unwrap_or(remaining);
                    }
                }
            }
        }
        path.extend(frames[..remaining].iter().rev().copied().flatten().cloned());
        if head.is_none() {
            self.trim_startup(&mut path);
        }
        path
    }

    /// Removes the frames that come before `main`, or before a thread's own function, since they are the same
    /// everywhere. A path that has nothing else stays whole.
    fn trim_startup(&self, path: &mut Vec<PathFrame>) {
        let is_startup = |frame: &PathFrame| {
            let QualifiedName { function, module, .. } = self.name(frame.name);
            function == "_start"
                || ["libc.so", "libc-2.", "libpthread", "ld-musl-"].iter().any(|start| module.starts_with(start))
        };
        path.drain(..path.iter().position(|frame| !is_startup(frame)).unwrap_or(0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retired_callers_are_not_put_under_a_function_that_made_a_tail_call() {
        let names = ["loop", "dispatch", "command", "generic", "free"];
        let frame = |address| StackFrame { module: ModuleId(0), address };
        let path_frame = |name| PathFrame { name: NameId(name), file: None, line: None, is_library: false };
        let table = FrameTable {
            names: names
                .map(|name| QualifiedName { function: name.into(), module: String::new(), origin: Origin::Native })
                .into(),
            starts: (0..5).map(path_frame).collect(),
            is_unseen: vec![false, true, false, false, true],
            symbolized: (0..5).map(|name| (frame(name.into()), vec![path_frame(name)])).collect(),
            unnamed: HashSet::new(),
            source_modules: Vec::new(),
        };
        let path = |head| {
            let path = table.merge_stack(&[3, 2, 0].map(FunctionKey), head, &[4, 3, 1, 0].map(frame));
            Vec::from_iter(path.iter().map(|frame| names[frame.name.0 as usize]))
        };
        assert_eq!(path(Some(1)), ["command", "generic", "free"]);
        assert_eq!(path(Some(2)), ["loop", "command", "generic", "free"]);
        assert_eq!(path(None), path(Some(2)));
    }
}
