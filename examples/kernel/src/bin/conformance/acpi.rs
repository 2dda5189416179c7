//! The list of CPUs, from firmware's ACPI tables.

use alloc::vec::Vec;

const HEADER: usize = 36;
/// In the table of interrupt controllers (MADT): where the entries start, and two of their types.
const ENTRIES: usize = HEADER + 8;
const XAPIC: u8 = 0;
const X2APIC: u8 = 9;
const ENABLED: u8 = 1;
/// No table of these is nearly so long.
const MOST_BYTES: usize = 1 << 20;

/// The APIC ids of the CPUs that can be started. `root` is the RSDT or the XSDT.
///
/// # Safety
/// The address is from the loader, and the first 4 GiB are mapped to themselves.
pub unsafe fn apic_ids(root: usize) -> Option<Vec<u32>> {
    // SAFETY: the addresses are firmware's, and name tables.
    let table = |address| unsafe { table_at(address) };
    let root = table(root)?;
    let pointers = root[HEADER..].chunks_exact(if root.starts_with(b"XSDT") { 8 } else { 4 });
    let madt = pointers.map(number).filter_map(table).find(|table| table.starts_with(b"APIC"))?;

    let (mut ids, mut rest) = (Vec::new(), madt.get(ENTRIES..)?);
    while let [_, length @ 2..=u8::MAX, ..] = *rest {
        let (entry, after) = rest.split_at_checked(length.into())?;
        match *entry {
            [XAPIC, _, _, id @ 0..=0xFE, flags, ..] if flags & ENABLED != 0 => ids.push(id.into()),
            [X2APIC, _, _, _, a, b, c, d, flags, ..] if flags & ENABLED != 0 => {
                ids.push(u32::from_le_bytes([a, b, c, d]))
            }
            _ => {}
        }
        rest = after;
    }
    // All ones would name every CPU, and firmware may list one in both forms.
    ids.retain(|&id| id != u32::MAX);
    ids.sort_unstable();
    ids.dedup();
    Some(ids)
}

/// `None` if it is not mapped, or makes no sense.
///
/// # Safety
/// Firmware has put a table there.
unsafe fn table_at(address: usize) -> Option<&'static [u8]> {
    let bytes = |length: usize| {
        let is_mapped = address != 0 && address.checked_add(length)? <= 4 << 30;
        // SAFETY: the bytes are mapped, and nothing writes them.
        is_mapped.then(|| unsafe { core::slice::from_raw_parts(address as *const u8, length) })
    };
    let length = number(&bytes(HEADER)?[4..8]);
    (HEADER..MOST_BYTES).contains(&length).then(|| bytes(length))?
}

fn number(little_endian: &[u8]) -> usize {
    little_endian.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte))
}
