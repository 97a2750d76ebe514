//! Names a recording's functions. Functions of one name in one module, such as the copies that a compiler makes, share
//! one entry.

use foldhash::HashMap;
use slowcall_format::base::text::unnamed_function;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{Call, CallStats, FunctionId, Origin, Recording};

use crate::thresholds::MIN_CALLS;

/// An index into a [`FunctionTable`]. Several `FunctionId`s of the recording can have the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionKey(pub u32);

#[derive(Clone, Debug, Default)]
pub struct FunctionInfo {
    /// `module+0x1234` if the function has no symbol.
    pub name: String,
    pub has_name: bool,
    pub module: String,
    pub origin: Origin,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// What kind of wait the function is known to make.
    pub wait: Option<WaitKind>,
    /// Why the function was not traced.
    pub skipped: Option<String>,
    /// Whether it is no function, but a span that the program has marked.
    pub is_span: bool,
    pub stats: CallStats,
}

impl FunctionInfo {
    pub fn is_rare(&self) -> bool {
        self.stats.histogram.count() < MIN_CALLS
    }

    /// The median, unless the function is rare.
    pub fn typical(&self) -> Option<Nanos> {
        self.stats.quantile(0.5).filter(|_| !self.is_rare())
    }
}

pub struct FunctionTable {
    functions: Vec<FunctionInfo>,
    /// By `FunctionId`.
    keys: Vec<FunctionKey>,
}

/// Stands for the functions whose names were in a damaged part of the recording.
const LOST: FunctionKey = FunctionKey(0);

impl FunctionTable {
    pub fn new(recording: &Recording) -> Self {
        let count = recording.functions.last_key_value().map_or(0, |(key, _)| key.0 as usize + 1);
        let mut table = Self {
            functions: vec![FunctionInfo { name: "(name lost)".into(), ..FunctionInfo::default() }],
            keys: vec![LOST; count],
        };
        let mut by_name = HashMap::default();
        for function in recording.functions.values() {
            let module = recording.modules.get(&function.module).map_or("", |module| &module.name);
            let name = function.name.clone().unwrap_or_else(|| unnamed_function(module, function.address));
            let key = *by_name.entry((module, name.clone())).or_insert_with(|| {
                table.functions.push(FunctionInfo {
                    name,
                    has_name: function.name.is_some(),
                    module: module.into(),
                    origin: recording.modules.get(&function.module).map(|module| module.origin).unwrap_or_default(),
                    ..FunctionInfo::default()
                });
                FunctionKey(table.functions.len() as u32 - 1)
            });
            table.keys[function.id.0 as usize] = key;
            let info = &mut table.functions[key.0 as usize];
            if info.file.is_none() {
                (info.file, info.line) = (function.file.clone(), function.line);
            }
            info.is_span |= function.span;
            info.wait = info.wait.max(function.wait.map(|kind| kind.migrated(&info.name)));
            info.skipped = info.skipped.take().or_else(|| function.skipped.clone());
        }
        for (function, stats) in &recording.summary.functions {
            let key = table.key(*function);
            table.functions[key.0 as usize].stats.merge(stats);
        }
        table
    }

    pub fn key(&self, function: FunctionId) -> FunctionKey {
        self.keys.get(function.0 as usize).copied().unwrap_or(LOST)
    }

    pub fn of(&self, call: &Call) -> &FunctionInfo {
        &self[self.key(call.function)]
    }

    pub fn get(&self, key: FunctionKey) -> Option<&FunctionInfo> {
        self.functions.get(key.0 as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = &FunctionInfo> {
        self.functions.iter()
    }

    pub fn iter_with_keys(&self) -> impl Iterator<Item = (FunctionKey, &FunctionInfo)> {
        (0..).map(FunctionKey).zip(&self.functions)
    }

    pub fn into_vec(self) -> Vec<FunctionInfo> {
        self.functions
    }
}

impl std::ops::Index<FunctionKey> for FunctionTable {
    type Output = FunctionInfo;

    fn index(&self, key: FunctionKey) -> &FunctionInfo {
        &self.functions[key.0 as usize]
    }
}
