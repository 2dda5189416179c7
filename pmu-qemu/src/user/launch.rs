//! Starting a program under QEMU, as exec would start it. QEMU itself knows no `#!`, and lets a
//! program that its guest execs run natively.

use std::ffi::{CString, OsStr, c_char, c_int};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::ptr;

/// Linux's limits on `#!` lines.
const LONGEST_LINE: u64 = 256;
const DEEPEST_SCRIPT: usize = 4;

unsafe extern "C" {
    fn execve(
        path: *const c_char,
        arguments: *const *const c_char,
        environment: *const *const c_char,
    ) -> c_int;
    fn access(path: *const c_char, mode: c_int) -> c_int;
}

/// Why QEMU cannot run a file.
#[derive(Debug)]
pub enum Unfit {
    /// Exec would fail too, with this error.
    NoProgram(io::Error),
    /// It is not an x86-64 program.
    OtherMachine,
    /// It would lose the privileges that exec gives it.
    SetId,
}

impl From<io::Error> for Unfit {
    fn from(error: io::Error) -> Self {
        Self::NoProgram(error)
    }
}

/// QEMU's command line and environment, ready for a process that may no longer allocate.
pub struct Launch {
    _strings: [Vec<CString>; 2],
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
}

// SAFETY: the pointers lead only into the strings, which the value owns and never changes.
unsafe impl Send for Launch {}
// SAFETY: as above.
unsafe impl Sync for Launch {}

impl Launch {
    /// Prepares to run the file at `path`, with `arguments` from its name on. `plugin` is the value
    /// of QEMU's `-plugin`.
    pub fn new(
        qemu: &Path,
        plugin: &str,
        path: &[u8],
        arguments: Vec<Vec<u8>>,
        environment: Vec<Vec<u8>>,
    ) -> Result<Self, Unfit> {
        let (path, arguments) = interpreter(path.to_vec(), arguments, DEEPEST_SCRIPT)?;
        // The seed makes the program's random bytes, and so its counts, the same on every run.
        let mut words: Vec<Vec<u8>> = vec![qemu.as_os_str().as_bytes().into()];
        words.extend(["-cpu", "max", "-seed", "1", "-plugin", plugin].map(Vec::from));
        // These would otherwise act on QEMU itself. Its flag cannot take a comma.
        let is_for_loader = |entry: &Vec<u8>| {
            (entry.starts_with(b"LD_") || entry.starts_with(b"QEMU_")) && !entry.contains(&b',')
        };
        let (for_loader, mut environment): (Vec<_>, Vec<_>) =
            environment.into_iter().partition(is_for_loader);
        words.extend(for_loader.into_iter().flat_map(|entry| [b"-E".into(), entry]));
        // QEMU hands the environment on backwards.
        environment.reverse();
        let mut arguments = arguments.into_iter();
        words.extend([b"-0".into(), arguments.next().unwrap_or_default(), b"--".into(), path]);
        words.extend(arguments);

        let strings = |list: Vec<Vec<u8>>| {
            list.into_iter()
                .map(CString::new)
                .collect::<Result<Vec<_>, _>>()
                .map_err(io::Error::from)
        };
        let strings = [strings(words)?, strings(environment)?];
        let [arguments, environment] = strings
            .each_ref()
            .map(|list| list.iter().map(|it| it.as_ptr()).chain([ptr::null()]).collect());
        Ok(Self { _strings: strings, arguments, environment })
    }

    /// Turns this process into QEMU, or says why it could not.
    pub fn exec(&self) -> io::Error {
        // SAFETY: both lists are of C strings, end in a null, and the first is not empty.
        unsafe { execve(self.arguments[0], self.arguments.as_ptr(), self.environment.as_ptr()) };
        io::Error::last_os_error()
    }
}

/// The program that really runs for a file, and its arguments.
fn interpreter(
    path: Vec<u8>,
    arguments: Vec<Vec<u8>>,
    depth: usize,
) -> Result<(Vec<u8>, Vec<Vec<u8>>), Unfit> {
    const EXECUTE: c_int = 1;
    const ENOEXEC: i32 = 8;
    let name = CString::new(path.clone()).map_err(io::Error::from)?;
    // SAFETY: the pointer is a C string.
    if unsafe { access(name.as_ptr(), EXECUTE) } != 0 {
        return Err(io::Error::last_os_error().into());
    }
    let metadata = Path::new(OsStr::from_bytes(&path)).metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::from(io::ErrorKind::PermissionDenied).into());
    }
    let mut start = Vec::new();
    File::open(OsStr::from_bytes(&path))?.take(LONGEST_LINE).read_to_end(&mut start)?;
    match &start[..] {
        [0x7F, b'E', b'L', b'F', ..]
            if start.get(4) != Some(&2) || start.get(18..20) != Some(&[62, 0]) =>
        {
            Err(Unfit::OtherMachine)
        }
        [0x7F, b'E', b'L', b'F', ..] if metadata.permissions().mode() & 0o6000 != 0 => {
            Err(Unfit::SetId)
        }
        [0x7F, b'E', b'L', b'F', ..] => Ok((path, arguments)),
        [b'#', b'!', rest @ ..] if depth > 0 => {
            let line = rest.split(|&byte| byte == b'\n').next().unwrap_or_default().trim_ascii();
            let words =
                line.splitn(2, |byte| b" \t".contains(byte)).map(|word| word.trim_ascii().to_vec());
            let arguments: Vec<_> =
                words.chain([path]).chain(arguments.into_iter().skip(1)).collect();
            interpreter(arguments[0].clone(), arguments, depth - 1)
        }
        _ => Err(io::Error::from_raw_os_error(ENOEXEC).into()),
    }
}
