//! The helpers of hash maps. Only putting a new key in takes a lock, that of its home, and nobody waits long for it.
//!
//! Throughout, `rsi` is the key's address, `r10d` its slot's state when it is live, and `r11d` its home.

use iced_x86::code_asm::*;

use super::maps::{EXIST, NO_EXIST};
use super::{Compiler, Emitted, Routine, area};
use crate::bpf::hash;
use crate::shm::layout::header;

const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
/// Some tens of microseconds. A holder that takes longer has lost its CPU, or is what this signal handler interrupted.
const SPINS: u32 = 1000;

/// The offsets and sizes of the loads that cover a key.
fn pieces(size: u32) -> impl Iterator<Item = (i32, u32)> {
    let next = move |offset: u32| (offset < size).then(|| (offset, 1 << (size - offset).min(8).ilog2()));
    std::iter::successors(next(0), move |&(offset, length)| next(offset + length))
        .map(|(offset, length)| (offset as i32, length))
}

impl Compiler<'_, '_> {
    fn hash_key(&mut self, map: usize) -> Emitted {
        let map = &self.maps[map];
        self.resolve_register(rsi, map.key_size, false)?;
        self.g.a.mov(rcx, MULTIPLIER)?;
        self.g.a.xor(eax, eax)?;
        for (offset, size) in pieces(map.key_size) {
            self.load_unsigned((rdx, edx), rsi + offset, size)?;
            self.g.a.xor(rax, rdx)?;
            self.g.a.imul_2(rax, rcx)?;
            self.g.a.ror(rax, 32)?;
        }
        self.g.a.imul_2(rax, rcx)?;
        self.g.a.shr(rax, 32)?;
        self.g.a.mov(r10d, eax)?;
        self.g.a.or(r10d, hash::LIVE)?;
        self.g.a.shr(eax, 32 - map.elements().ilog2())?;
        self.g.a.mov(r11d, eax)
    }

    /// `edi` = the number of the slot that is `ecx` from the home, and `rdx` = its address. Uses `rax`.
    fn find_slot(&mut self, map: usize) -> Emitted {
        let (map, maps) = (&self.maps[map], self.g.maps_address());
        self.g.a.lea(edi, ptr(r11 + rcx))?;
        self.g.a.and(edi, map.elements() - 1)?;
        self.g.a.imul_3(edx, edi, map.stride() as i32)?;
        self.g.a.mov(rax, maps + map.first_element())?;
        self.g.a.add(rdx, rax)
    }

    /// Goes to `again` unless that was the last slot within reach.
    fn next_slot(&mut self, map: usize, again: CodeLabel) -> Emitted {
        self.g.a.inc(ecx)?;
        self.g.a.cmp(ecx, hash::REACH.min(self.maps[map].elements()))?;
        self.g.a.jb(again)
    }

    /// Finds the key's slot as `find_slot` does, or sets the sign flag.
    pub(super) fn search_routine(&mut self, map: usize) -> Emitted {
        let [again, other, none] = self.g.labels();
        self.g.a.xor(ecx, ecx)?;
        self.g.place(again)?;
        self.find_slot(map)?;
        self.g.a.mov(eax, dword_ptr(rdx + hash::STATE))?;
        self.g.a.test(eax, eax)?;
        self.g.a.jz(none)?;
        self.g.a.cmp(eax, r10d)?;
        self.g.a.jne(other)?;
        for (offset, size) in pieces(self.maps[map].key_size) {
            let stored = rdx + (hash::KEY + offset);
            self.load_unsigned((rax, eax), rsi + offset, size)?;
            match size {
                1 => self.g.a.cmp(byte_ptr(stored), al),
                2 => self.g.a.cmp(word_ptr(stored), ax),
                4 => self.g.a.cmp(dword_ptr(stored), eax),
                _ => self.g.a.cmp(qword_ptr(stored), rax),
            }?;
            self.g.a.jne(other)?;
        }
        self.g.a.ret()?;
        self.g.place(other)?;
        self.next_slot(map, again)?;
        self.g.place(none)?;
        self.g.a.or(edi, -1)?;
        self.g.a.ret()
    }

    pub(super) fn look_up_in_hash(&mut self, map: usize) -> Emitted {
        let [none] = self.g.labels();
        self.hash_key(map)?;
        self.call(Routine::Search(map))?;
        self.g.a.js(none)?;
        self.g.a.mov(eax, edi)?;
        self.point_to_element(map)?;
        self.succeed()?;
        self.g.place(none)?;
        self.answer(0)
    }

    pub(super) fn delete_from_hash(&mut self, map: usize) -> Emitted {
        let [none] = self.g.labels();
        self.hash_key(map)?;
        self.call(Routine::Search(map))?;
        self.g.a.js(none)?;
        self.g.a.mov(eax, r10d)?;
        self.g.a.mov(ecx, hash::DELETED)?;
        self.g.a.lock().cmpxchg(dword_ptr(rdx + hash::STATE), ecx)?;
        self.g.a.jne(none)?;
        self.change_count(map, -1)?;
        self.answer(0)?;
        self.g.place(none)?;
        self.answer((-libc::ENOENT).into())
    }

    /// `eax` = what it was. Uses `rcx`.
    fn change_count(&mut self, map: usize, by: i32) -> Emitted {
        let head = self.g.maps_address() + self.maps[map].offset;
        self.g.a.mov(rcx, head)?;
        self.g.a.mov(eax, by)?;
        self.g.a.lock().xadd(dword_ptr(rcx + hash::COUNT), eax)
    }

    /// Takes the lock's address off the stack.
    fn unlock(&mut self) -> Emitted {
        self.g.a.pop(rax)?;
        self.g.a.mov(dword_ptr(rax), 0)
    }

    /// ```text
    /// if the key is not there:
    ///     lock its home; if it is still not there: claim a free slot, fill it, and make it live
    /// else: copy the value
    /// ```
    pub(super) fn update_hash(&mut self, number: usize) -> Emitted {
        let [exists, overwrite, absent, spin, locked, insert, again, taken, full] = self.g.labels();
        let (map, value) = (&self.maps[number], rdx + self.maps[number].value_offset() as i32);
        self.resolve_register(r8, map.value_size, false)?;
        self.hash_key(number)?;
        self.call(Routine::Search(number))?;
        self.g.a.js(absent)?;
        self.g.place(exists)?;
        self.g.a.cmp(r9, NO_EXIST)?;
        self.g.a.jne(overwrite)?;
        self.answer((-libc::EEXIST).into())?;
        self.g.place(overwrite)?;
        self.copy(value, ptr(r8), map.value_size)?;
        self.answer(0)?;

        let [may_insert] = self.g.labels();
        self.g.place(absent)?;
        self.g.a.cmp(r9, EXIST)?;
        self.g.a.jne(may_insert)?;
        self.answer((-libc::ENOENT).into())?;
        self.g.place(may_insert)?;
        self.g.a.xor(ecx, ecx)?;
        self.find_slot(number)?;
        self.g.a.add(rdx, hash::LOCK)?;
        self.g.place(spin)?;
        self.g.a.lock().bts(dword_ptr(rdx), 0)?;
        self.g.a.jnc(locked)?;
        self.g.a.pause()?;
        self.g.a.inc(ecx)?;
        self.g.a.cmp(ecx, SPINS)?;
        self.g.a.jb(spin)?;
        self.g.a.lock().inc(qword_ptr(rbx + header::BPF_FAULTS))?;
        self.g.a.sub(qword_ptr(rbp + area::FUEL), 100 * SPINS as i32)?;
        self.answer((-libc::EBUSY).into())?;

        self.g.place(locked)?;
        self.g.a.push(rdx)?;
        self.call(Routine::Search(number))?;
        self.g.a.js(insert)?;
        self.unlock()?;
        self.g.a.jmp(exists)?;

        self.g.place(insert)?;
        self.change_count(number, 1)?;
        self.g.a.cmp(eax, map.entries)?;
        self.g.a.jae(full)?;
        self.g.a.xor(ecx, ecx)?;
        self.g.place(again)?;
        self.find_slot(number)?;
        self.g.a.mov(eax, dword_ptr(rdx + hash::STATE))?;
        self.g.a.test(eax, !hash::DELETED)?;
        self.g.a.jnz(taken)?;
        self.g.a.mov(edi, hash::CLAIMED)?;
        self.g.a.lock().cmpxchg(dword_ptr(rdx + hash::STATE), edi)?;
        self.g.a.jne(taken)?;
        self.copy(rdx + hash::KEY, ptr(rsi), map.key_size)?;
        self.copy(value, ptr(r8), map.value_size)?;
        self.g.a.mov(dword_ptr(rdx + hash::STATE), r10d)?;
        self.unlock()?;
        self.answer(0)?;
        self.g.place(taken)?;
        self.next_slot(number, again)?;
        self.g.place(full)?;
        self.change_count(number, -1)?;
        self.unlock()?;
        self.answer((-libc::E2BIG).into())
    }
}
