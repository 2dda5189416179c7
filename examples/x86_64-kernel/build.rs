//! Links the kernel with no C library, so that it builds for the host's own target.

fn main() {
    let script = concat!("-T", env!("CARGO_MANIFEST_DIR"), "/link.ld");
    for argument in ["-nostdlib", "-static", "-no-pie", script] {
        println!("cargo::rustc-link-arg={argument}");
    }
    // In build.rs
}
