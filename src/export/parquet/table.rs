//! Writes one Parquet file, a row group at a time, which is encoded while the next fills.

use std::io::{self, Write};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread::JoinHandle;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding, LogicalType, Repetition, Type as Physical, ZstdLevel};
use parquet::column::writer::{ColumnCloseResult, ColumnWriter, get_column_writer};
use parquet::data_type::ByteArray;
use parquet::errors::Result;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesPtr};
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::types::{ColumnDescPtr, Type};
use rayon::prelude::*;

const GROUP_ROWS: usize = 1 << 17;
/// A row group also ends once it has this much text of its own.
const GROUP_TEXT: usize = 16 << 20;
const BATCH: usize = 4096;

/// A number, or the index of a text.
pub type Cell = i64;
pub const NULL: Cell = i64::MIN;

/// Spark has no unsigned type.
pub fn number(value: u64) -> Cell {
    value.try_into().unwrap_or(Cell::MAX)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Number,
    NumberOrNull,
    Text,
    TextOrNull,
}

/// A column of one row group. One that has a single value is kept with that and its length, since the next is mostly the same.
type Encoded = (Bytes, ColumnCloseResult, Option<(Cell, usize)>);

/// A row group's cells and texts, and then its encoded columns.
#[derive(Clone)]
struct Group<const N: usize> {
    columns: [Vec<Cell>; N],
    texts: Vec<ByteArray>,
    encoded: Vec<Encoded>,
}

pub struct Table<W: Write + Send, const N: usize> {
    writer: SerializedFileWriter<W>,
    filling: Group<N>,
    encoding: Option<JoinHandle<Result<Group<N>>>>,
    /// How many texts outlast a row group, and the size of the rest.
    names: usize,
    text_bytes: usize,
}

impl<W: Write + Send, const N: usize> Table<W, N> {
    /// The cells 0, 1 and so on of a text column stand for `names`.
    pub fn new<'a>(out: W, columns: [(&str, Kind); N], names: impl IntoIterator<Item = &'a str>) -> io::Result<Self> {
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_statistics_enabled(EnabledStatistics::None)
            .set_write_batch_size(BATCH);
        let mut fields = Vec::new();
        for (name, kind) in columns {
            let field = if matches!(kind, Kind::Text | Kind::TextOrNull) {
                Type::primitive_type_builder(name, Physical::BYTE_ARRAY).with_logical_type(Some(LogicalType::String))
            } else {
                properties = properties
                    .set_column_dictionary_enabled(name.into(), false)
                    .set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED)
                    .set_column_statistics_enabled(name.into(), EnabledStatistics::Chunk);
                Type::primitive_type_builder(name, Physical::INT64)
            };
            let is_required = matches!(kind, Kind::Number | Kind::Text);
            let repetition = if is_required { Repetition::REQUIRED } else { Repetition::OPTIONAL };
            fields.push(Arc::new(field.with_repetition(repetition).build()?));
        }
        let schema = Type::group_type_builder("slowcall").with_fields(fields).build()?;
        let writer = SerializedFileWriter::new(out, schema.into(), properties.build().into())?;
        let texts = Vec::from_iter(names.into_iter().map(ByteArray::from));
        let (names, columns) = (texts.len(), std::array::from_fn(|_| Vec::new()));
        Ok(Self {
            writer,
            filling: Group { columns, texts, encoded: Vec::new() },
            encoding: None,
            names,
            text_bytes: 0,
        })
    }

    /// A cell for the next row only.
    pub fn text(&mut self, text: &str) -> Cell {
        self.text_bytes += text.len() + size_of::<ByteArray>();
        self.filling.texts.push(text.into());
        self.filling.texts.len() as Cell - 1
    }

    pub fn text_or_null(&mut self, text: Option<&str>) -> Cell {
        text.map_or(NULL, |text| self.text(text))
    }

    pub fn push(&mut self, row: [Cell; N]) -> io::Result<()> {
        self.filling.columns.iter_mut().zip(row).for_each(|(column, cell)| column.push(cell));
        if self.filling.columns[0].len() >= GROUP_ROWS || self.text_bytes >= GROUP_TEXT { self.flush() } else { Ok(()) }
    }

    /// Writes the group that is being encoded, and returns it.
    fn write(&mut self) -> Result<Option<Group<N>>> {
        let Some(encoding) = self.encoding.take() else { return Ok(None) };
        let (group, mut out) =
            (encoding.join().unwrap_or_else(|panic| resume_unwind(panic))?, self.writer.next_row_group()?);
        group.encoded.iter().try_for_each(|(bytes, closed, _)| out.append_column(bytes, closed.clone()))?;
        out.close().map(|_| Some(group))
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut next = self.write()?.unwrap_or_else(|| self.filling.clone());
        next.columns.iter_mut().for_each(Vec::clear);
        next.texts.truncate(self.names);
        let (last, names) = (std::mem::take(&mut next.encoded), self.names);
        let mut group = std::mem::replace(&mut self.filling, next);
        let (schema, properties) = (self.writer.schema_descr().clone(), self.writer.properties().clone());
        self.text_bytes = 0;
        self.encoding = Some(std::thread::Builder::new().spawn(move || {
            let column = |(index, cells): (usize, &Vec<Cell>)| {
                let is_lasting = schema.column(index).physical_type() == Physical::INT64 || cells[0] < names as Cell;
                let single =
                    (is_lasting && cells.iter().all(|&cell| cell == cells[0])).then_some((cells[0], cells.len()));
                match last.get(index).filter(|last| single.is_some() && last.2 == single) {
                    Some(same) => Ok(same.clone()),
                    None => encode(schema.column(index), properties.clone(), cells, &group.texts)
                        .map(|(bytes, closed)| (bytes, closed, single)),
                }
            };
            group.encoded = group.columns.par_iter().enumerate().with_max_len(1).map(column).collect::<Result<_>>()?;
            Ok(group)
        })?);
        Ok(())
    }

    pub fn finish(mut self, note: KeyValue) -> io::Result<()> {
        if !self.filling.columns[0].is_empty() {
            self.flush()?;
        }
        self.write()?;
        self.writer.append_key_value_metadata(note);
        Ok(self.writer.close().map(drop)?)
    }
}

fn encode(
    column: ColumnDescPtr,
    properties: WriterPropertiesPtr,
    cells: &[Cell],
    texts: &[ByteArray],
) -> Result<(Bytes, ColumnCloseResult)> {
    let (mut out, is_optional) = (TrackedWrite::new(Vec::new()), column.max_def_level() > 0);
    let mut writer = get_column_writer(column, properties, Box::new(SerializedPageWriter::new(&mut out)));
    // A text is only set where it differs from the last batch's, since each copy counts a reference.
    let (mut levels, mut present, mut values): (_, _, Vec<ByteArray>) = (Vec::new(), Vec::new(), Vec::new());
    let mut held: Vec<Cell> = Vec::new();
    for mut batch in cells.chunks(BATCH) {
        if is_optional {
            levels.clear();
            levels.extend(batch.iter().map(|&cell| i16::from(cell != NULL)));
            present.clear();
            present.extend(batch.iter().filter(|&&cell| cell != NULL));
            batch = &present;
        }
        let levels = is_optional.then_some(levels.as_slice());
        match &mut writer {
            ColumnWriter::ByteArrayColumnWriter(writer) => {
                held.resize(held.len().max(batch.len()), NULL);
                values.resize(held.len(), ByteArray::new());
                for ((held, value), &cell) in held.iter_mut().zip(&mut values).zip(batch) {
                    if std::mem::replace(held, cell) != cell {
                        *value = texts[cell as usize].clone();
                    }
                }
                writer.write_batch(&values[..batch.len()], levels, None)?
            }
            ColumnWriter::Int64ColumnWriter(writer) => writer.write_batch(batch, levels, None)?,
            _ => unreachable!("a table has only numbers and texts"),
        };
    }
    let closed = writer.close()?;
    Ok((out.into_inner()?.into(), closed))
}
