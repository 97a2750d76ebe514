//! Reads the tables that Go's linker leaves in every program, stripped or not, because the runtime needs them itself.
//!
//! ```text
//! .go.buildinfo   the version of Go
//! module data     where the code and the inline trees begin
//! pclntab         each function's name, and for each of its instructions the frame's size, the line, and more
//! ```

mod module_data;
mod pclntab;

use object::Object;

use super::file::ElfFile;
pub use pclntab::{GoFunction, GoTable};

const SECTIONS: [&str; 4] = [".gopclntab", ".data.rel.ro.gopclntab", ".go.buildinfo", ".note.go.buildid"];
const BUILD_INFO_MAGIC: &[u8] = b"\xff Go buildinf:";
/// Since Go 1.18 the version follows the build information's header, after a byte with its length.
const BUILD_INFO_HEADER: usize = 32;

impl ElfFile {
    /// Whether the binary has Go's runtime in it.
    pub fn is_go(&self) -> bool {
        self.parse_or_log().is_some_and(|elf| SECTIONS.iter().any(|name| elf.section_by_name(name).is_some()))
    }

    /// The N of the Go 1.N that has built the binary. None for a version that was never released, or is older than 1.18.
    pub fn go_version(&self) -> Option<u32> {
        let (_, info) = self.read_section(".go.buildinfo").filter(|(_, info)| info.starts_with(BUILD_INFO_MAGIC))?;
        let minor = info.get(BUILD_INFO_HEADER + 1..)?.strip_prefix(b"go1.")?;
        let digits = minor.iter().take(usize::from(info[BUILD_INFO_HEADER]).checked_sub(4)?);
        String::from_iter(digits.take_while(|byte| byte.is_ascii_digit()).map(|&byte| char::from(byte))).parse().ok()
    }
}
