fn main() -> std::process::ExitCode {
    stepwatch::cli::main()
}
