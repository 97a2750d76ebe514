//! Checks a name from a perf map against the JVM's own records.
//!
//! A JVM writes its perf map once, when it is asked to. It then goes on to free code and to use the addresses again, within
//! seconds while it warms up. So a name counts only if the code at its address still belongs to a method of that name. All
//! offsets come from the tables that HotSpot exports for debuggers.
//!
//! ```text
//! address -> a code heap -> its map of segments -> nmethod -> Method -> ConstMethod -> ConstantPool -> the names
//! ```

use crate::runtimes::jit::NameCheck;
use crate::runtimes::memory::MemoryView;

/// `VMStructEntry`: a type's name, a field's, and the field's offset or, if it is static, its address.
const FIELD_ENTRY: u64 = 48;
const FIELD_OFFSET: u64 = 32;
const FIELD_ADDRESS: u64 = 40;
/// `VMTypeEntry`: a type's name, and its size.
const TYPE_ENTRY: u64 = 40;
const TYPE_SIZE: u64 = 32;
/// No table, no list of heaps and no way back to the start of a block is longer.
const MAX_ENTRIES: u64 = 4096;
const MAX_HEAPS: u32 = 8;
const MAX_HOPS: u32 = 4096;
/// In the map of segments, one that is in no block. Any other number says how far to go back towards the block's start.
const FREE_SEGMENT: u8 = 0xff;

struct CodeHeap {
    start: u64,
    end: u64,
    segment_map: u64,
    segment_shift: u32,
}

struct CodeCache {
    heaps: Vec<CodeHeap>,
    block_header: u64,
    blob_name: u64,
    method: u64,
    const_method: u64,
    constants: u64,
    name_index: u64,
    pool_size: u64,
    pool_holder: u64,
    class_name: u64,
    symbol_length: u64,
    symbol_body: u64,
}

/// The entries of a table, which ends with one that has no name. `table` is the address of the pointer to it.
fn entries(memory: &mut MemoryView<'_>, table: u64, size: u64) -> Option<Vec<u64>> {
    let first = memory.word(table, 0)?;
    let all = (0..MAX_ENTRIES).map_while(|index| first.checked_add(index * size));
    Some(all.take_while(|&entry| memory.word(entry, 0).is_some_and(|name| name != 0)).collect())
}

/// A word of the first entry whose own first words point to these strings.
fn look_up(memory: &mut MemoryView<'_>, entries: &[u64], names: &[&str], column: u64) -> Option<u64> {
    let entry = entries.iter().find(|&&entry| {
        names
            .iter()
            .zip(0..)
            .all(|(name, index)| memory.word(entry, 8 * index).is_some_and(|text| memory.has_string(text, name)))
    });
    memory.word(*entry?, column)
}

/// Takes the addresses of the two tables. None if they lack a field, as those of a version that isn't known may.
pub(super) fn open(memory: &mut MemoryView<'_>, [fields, types]: [u64; 2]) -> Option<Box<dyn NameCheck>> {
    let (fields, types) = (entries(memory, fields, FIELD_ENTRY)?, entries(memory, types, TYPE_ENTRY)?);
    let [block_header, pool_size] =
        ["HeapBlock", "ConstantPool"].map(|name| look_up(memory, &types, &[name], TYPE_SIZE));
    let list = look_up(memory, &fields, &["CodeCache", "_heaps"], FIELD_ADDRESS)
        .and_then(|address| memory.word(address, 0))?;
    // Some fields have moved from one type to another.
    let mut offset = |types: &[&str], field| {
        types
            .iter()
            .find_map(|name| look_up(memory, &fields, &[name, field], FIELD_OFFSET))
            .filter(|&offset| offset < 1 << 16)
    };
    let mut cache = CodeCache {
        heaps: Vec::new(),
        block_header: block_header?,
        blob_name: offset(&["CodeBlob"], "_name")?,
        method: offset(&["CompiledMethod", "nmethod"], "_method")?,
        const_method: offset(&["Method"], "_constMethod")?,
        constants: offset(&["ConstMethod"], "_constants")?,
        name_index: offset(&["ConstMethod"], "_name_index")?,
        pool_size: pool_size.filter(|&size| size < 1 << 16)?,
        pool_holder: offset(&["ConstantPool"], "_pool_holder")?,
        class_name: offset(&["Klass"], "_name")?,
        symbol_length: offset(&["Symbol"], "_length")?,
        symbol_body: offset(&["Symbol"], "_body")?,
    };
    let (length, data) =
        (offset(&["GrowableArrayBase", "GenericGrowableArray"], "_len")?, offset(&["GrowableArray<int>"], "_data")?);
    let (space, segment_map, shift) = (
        offset(&["CodeHeap"], "_memory")?,
        offset(&["CodeHeap"], "_segmap")?,
        offset(&["CodeHeap"], "_log2_segment_size")?,
    );
    let (low, high) = (offset(&["VirtualSpace"], "_low_boundary")?, offset(&["VirtualSpace"], "_high_boundary")?);
    for index in 0..memory.field::<u32>(list, length)?.min(MAX_HEAPS) {
        let heap = memory.word(list, data).and_then(|items| memory.word(items, 8 * u64::from(index)))?;
        cache.heaps.push(CodeHeap {
            start: memory.word(heap, space + low)?,
            end: memory.word(heap, space + high)?,
            segment_map: memory.word(heap, segment_map + low)?,
            segment_shift: memory.field::<u32>(heap, shift).filter(|&shift| shift < 32)?,
        });
    }
    Some(Box::new(cache))
}

impl CodeCache {
    /// The blob of code that has this address.
    fn blob(&self, memory: &mut MemoryView<'_>, address: u64) -> Option<u64> {
        let heap = self.heaps.iter().find(|heap| (heap.start..heap.end).contains(&address))?;
        let mut segment = (address - heap.start) >> heap.segment_shift;
        for _ in 0..MAX_HOPS {
            match memory.field::<u8>(heap.segment_map, segment).filter(|&back| back != FREE_SEGMENT)? {
                0 => return (heap.start + (segment << heap.segment_shift)).checked_add(self.block_header),
                back => segment = segment.checked_sub(back.into())?,
            }
        }
        None
    }

    fn symbol(&self, memory: &mut MemoryView<'_>, symbol: u64) -> Option<String> {
        let length: u16 = memory.field(symbol, self.symbol_length)?;
        Some(String::from_utf8_lossy(&memory.bytes(symbol, self.symbol_body, length.into())?).into_owned())
    }

    /// The class and the name of the method whose compiled code has this address.
    fn method_at(&self, memory: &mut MemoryView<'_>, address: u64) -> Option<[String; 2]> {
        let blob = self.blob(memory, address)?;
        let kind = memory.word(blob, self.blob_name)?;
        (memory.has_string(kind, "nmethod") || memory.has_string(kind, "native nmethod")).then_some(())?;
        let method = memory.word(blob, self.method).and_then(|method| memory.word(method, self.const_method))?;
        let (pool, index) = (memory.word(method, self.constants)?, memory.field::<u16>(method, self.name_index)?);
        let class = memory.word(pool, self.pool_holder).and_then(|class| memory.word(class, self.class_name))?;
        let name = memory.word(pool, self.pool_size + 8 * u64::from(index))?;
        Some([self.symbol(memory, class)?, self.symbol(memory, name)?])
    }
}

impl NameCheck for CodeCache {
    fn holds(&self, memory: &mut MemoryView<'_>, address: u64, name: &str) -> bool {
        // The JVM's own code has no method, and stays where it is.
        let Some(claimed) = super::method(name) else { return self.method_at(memory, address).is_none() };
        // Packages are parted by `/` within the JVM, and a hidden class has a `+` where the map has a `/`.
        const SEPARATORS: [char; 3] = ['.', '/', '+'];
        self.method_at(memory, address)
            .is_some_and(|[class, method]| class.split(SEPARATORS).chain([&*method]).eq(claimed.split(SEPARATORS)))
    }
}
