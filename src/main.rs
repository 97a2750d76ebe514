fn main() -> std::process::ExitCode {
    slowcall::cli::main()
}
