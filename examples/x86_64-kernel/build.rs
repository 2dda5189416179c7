//! Links the kernel at a fixed address, as Multiboot needs.

fn main() {
    println!("cargo::rustc-link-arg=-T{}/link.ld", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rustc-link-arg=--no-pie");
}
