//! Compiles the protobuf schemas, with no need for protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // `proto` links to the repository's folder, and `cargo package` copies what a link leads to.
    println!("cargo::rerun-if-changed=proto");
    prost_build::compile_fds(protox::compile(
        ["checkpoint.proto", "strategy.proto"],
        ["proto"],
    )?)?;
    Ok(())
}
