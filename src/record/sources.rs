//! Finds source lines on a thread of its own, because reading them can take seconds.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use super::library::Binary;
use crate::base::address::FileAddress;
use crate::base::source::SourceLine;
use crate::binary::debug::Lines;
use crate::format::ModuleId;

type Place = (ModuleId, FileAddress);

pub struct Sources {
    questions: Sender<(Arc<Binary>, FileAddress)>,
    answers: Receiver<(Place, Vec<SourceLine>)>,
    /// Empty until the answer has come.
    known: HashMap<Place, Vec<SourceLine>>,
    unanswered: usize,
}

impl Sources {
    pub fn new() -> std::io::Result<Self> {
        let ((questions, asked), (answer, answers)) = (channel::<(Arc<Binary>, FileAddress)>(), channel());
        std::thread::Builder::new().name("sources".into()).spawn(move || {
            let mut tables: HashMap<ModuleId, Option<Lines>> = HashMap::new();
            for (binary, address) in asked {
                let read = || Lines::read(&binary.debug().or_else(|| binary.elf())?);
                let lines = tables.entry(binary.id).or_insert_with(read).as_ref().map(|lines| lines.at(address));
                let _ = answer.send(((binary.id, address), lines.unwrap_or_default()));
            }
        })?;
        Ok(Self { questions, answers, known: HashMap::new(), unanswered: 0 })
    }

    pub fn ask(&mut self, binary: &Arc<Binary>, address: FileAddress) {
        if binary.has_lines && !self.known.contains_key(&(binary.id, address)) {
            self.known.insert((binary.id, address), Vec::new());
            self.unanswered += usize::from(self.questions.send((binary.clone(), address)).is_ok());
        }
    }

    /// Takes the answers that come within `patience`.
    pub fn wait(&mut self, patience: Duration) {
        let began = Instant::now();
        while self.unanswered > 0
            && let Ok((place, lines)) = self.answers.recv_timeout(patience.saturating_sub(began.elapsed()))
        {
            self.known.insert(place, lines);
            self.unanswered -= 1;
        }
    }

    pub fn get(&self, module: ModuleId, address: FileAddress) -> &[SourceLine] {
        self.known.get(&(module, address)).map_or(&[], Vec::as_slice)
    }
}
