//! Writes one Parquet file, a row group at a time, whose columns are encoded side by side.

use std::io::{self, Write};
use std::sync::Arc;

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

const GROUP_ROWS: usize = 1 << 18;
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

pub struct Table<W: Write + Send, const N: usize> {
    writer: SerializedFileWriter<W>,
    columns: [Vec<Cell>; N],
    texts: Vec<ByteArray>,
    /// How many of them outlast a row group, and the size of the rest.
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
        Ok(Self { writer, columns: std::array::from_fn(|_| Vec::new()), names: texts.len(), texts, text_bytes: 0 })
    }

    /// A cell for the next row only.
    pub fn text(&mut self, text: &str) -> Cell {
        self.text_bytes += text.len() + size_of::<ByteArray>();
        self.texts.push(text.into());
        self.texts.len() as Cell - 1
    }

    pub fn text_or_null(&mut self, text: Option<&str>) -> Cell {
        text.map_or(NULL, |text| self.text(text))
    }

    pub fn push(&mut self, row: [Cell; N]) -> io::Result<()> {
        self.columns.iter_mut().zip(row).for_each(|(column, cell)| column.push(cell));
        if self.columns[0].len() >= GROUP_ROWS || self.text_bytes >= GROUP_TEXT { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        let (schema, properties) = (self.writer.schema_descr(), self.writer.properties());
        let column =
            |(index, cells): (usize, &Vec<Cell>)| encode(schema.column(index), properties.clone(), cells, &self.texts);
        let encoded: Vec<_> = self.columns.par_iter().enumerate().with_max_len(1).map(column).collect::<Result<_>>()?;
        let mut group = self.writer.next_row_group()?;
        encoded.into_iter().try_for_each(|(bytes, closed)| group.append_column(&bytes, closed))?;
        group.close()?;
        self.columns.iter_mut().for_each(Vec::clear);
        self.texts.truncate(self.names);
        self.text_bytes = 0;
        Ok(())
    }

    pub fn finish(mut self, note: KeyValue) -> io::Result<()> {
        if !self.columns[0].is_empty() {
            self.flush()?;
        }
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
