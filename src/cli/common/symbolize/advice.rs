//! Says in one line how to get the names that an answer lacks.

use std::path::Path;
use std::process::{Command, Stdio};

use slowcall_analysis::explain::SourceFrame;
use slowcall_format::Module;
use slowcall_format::base::log::LogError;
use slowcall_format::base::text::Escaped;
use slowcall_instrument::elf::ElfFile;
use slowcall_recorder::sys::procfs;

/// The debuginfod server of each distribution, by its `ID` in `os-release`.
const SERVERS: [(&str, &str); 6] = [
    ("debian", "https://debuginfod.debian.net"),
    ("ubuntu", "https://debuginfod.ubuntu.com"),
    ("fedora", "https://debuginfod.fedoraproject.org"),
    ("centos", "https://debuginfod.centos.org"),
    ("arch", "https://debuginfod.archlinux.org"),
    ("opensuse-tumbleweed", "https://debuginfod.opensuse.org"),
];

fn output_of(program: &str, arguments: &[&str]) -> Option<String> {
    let output =
        Command::new(program).args(arguments).stdin(Stdio::null()).output().or_log(format_args!("run {program}"));
    Some(String::from_utf8_lossy(&output.filter(|output| output.status.success())?.stdout).into())
}

/// The package of debug files for a module that a package of this machine has installed.
fn debug_package(module: &Module) -> Option<String> {
    ElfFile::open(Path::new(&module.path)).ok().filter(|file| file.build_id() == module.build_id)?;
    // dpkg knows a file by the path that it had before /lib and /bin became links.
    let paths = [&module.path, module.path.trim_start_matches("/usr")];
    let of_dpkg = paths.into_iter().find_map(|path| output_of("dpkg-query", &["--search", "--", path]));
    let of_dpkg = of_dpkg.and_then(|owner| Some(format!("{}-dbgsym", owner.lines().last()?.split([':', ',']).next()?)));
    of_dpkg
        .or_else(|| output_of("rpm", &["--query", "--queryformat", "%{NAME}-debuginfo", "--file", "--", &module.path]))
}

fn distribution_server() -> Option<&'static str> {
    let release = procfs::try_text("/etc/os-release")?;
    let id = release.lines().find_map(|line| line.strip_prefix("ID="))?.trim_matches('"');
    SERVERS.iter().find(|(known, _)| *known == id).map(|&(_, url)| url)
}

/// None if all of the `shown` frames have names. The advice is for the module with the most that don't.
pub fn advice_on_names<'a>(
    shown: impl Iterator<Item = &'a SourceFrame>,
    modules: impl Iterator<Item = &'a Module>,
) -> Option<String> {
    let unnamed = Vec::from_iter(shown.filter(|frame| !frame.has_name()));
    let count = |module: &Module| unnamed.iter().filter(|frame| frame.module == module.name).count();
    let module = modules.filter(|module| count(module) > 0).max_by_key(|module| count(module))?;
    let remedy = match (debug_package(module), distribution_server().filter(|_| !super::fetching::has_servers())) {
        (Some(package), Some(server)) => format!("install {package}, or set DEBUGINFOD_URLS={server}"),
        (Some(package), None) => format!("install {package}"),
        (None, _) => {
            "give --debug-dir a folder with its debug file or an unstripped copy, or set DEBUGINFOD_URLS".into()
        }
    };
    Some(Escaped(format!("Some functions of {} have no names. To get them, {remedy}.", module.name)).to_string())
}
