//! Pages of text in a framebuffer. A wide screen has several columns, so that few photographs do.
//!
//! The memory is uncached and slow. So nothing scrolls, and only characters that change are drawn.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use noto_sans_mono_bitmap::{FontWeight, RasterHeight, get_raster, get_raster_width};

const WEIGHT: FontWeight = FontWeight::Regular;
const SIZE: RasterHeight = RasterHeight::Size16;
const GLYPH_WIDTH: usize = get_raster_width(WEIGHT, SIZE);
/// A column is at least so many characters wide, if the screen is.
const LEAST_WIDTH: usize = 110;
const INDENT: &str = "               ";

/// Red, green and blue.
type Colour = [u8; 3];
const PLAIN: Colour = [0xFF; 3];
const MARKED: Colour = [0xFF, 0xE0, 0x40];
const FOOTER: Colour = [0x60, 0xE0, 0xFF];

pub struct Framebuffer {
    pub physical: u64,
    pub width: usize,
    pub height: usize,
    pub bytes_per_row: usize,
    pub bytes_per_pixel: usize,
    /// The lowest bit and the number of bits of red, green and blue.
    pub fields: [(u8, u8); 3],
}

pub struct Screen {
    framebuffer: Framebuffer,
    /// Where it is mapped.
    address: usize,
    /// The pixels along one side of a pixel of the font.
    scale: usize,
    columns: usize,
    /// The characters across one column, and the rows above the footer.
    width: usize,
    rows: usize,
    /// What is on the screen, row by row. It starts as something that no text matches.
    cells: Vec<(char, Colour)>,
    lines: Vec<String>,
}

impl Screen {
    /// `None` if no text would fit.
    ///
    /// # Safety
    /// Call it once, with a framebuffer that nothing else uses.
    pub unsafe fn new(framebuffer: Framebuffer) -> Option<Self> {
        let scale = (framebuffer.height / 900).max(1);
        let across = framebuffer.width / (GLYPH_WIDTH * scale);
        let rows = (framebuffer.height / (SIZE.val() * scale)).checked_sub(1)?;
        let columns = (across / LEAST_WIDTH).max(1);
        let is_usable = across > 2 * INDENT.len()
            && rows > 0
            && framebuffer.bytes_per_pixel <= 4
            && framebuffer.fields.iter().all(|&(lowest, bits)| lowest < 32 && bits < 16);
        is_usable.then(|| Self {
            // SAFETY: this is the one call.
            address: unsafe { kernel::map_device(framebuffer.physical) }.expose_provenance(),
            framebuffer,
            scale,
            columns,
            width: across / columns,
            rows,
            cells: vec![('\0', PLAIN); across / columns * columns * (rows + 1)],
            lines: vec![String::new()],
        })
    }

    /// Adds text, and shows the page that it ends on.
    pub fn append(&mut self, text: &str) {
        let mut line = self.lines.pop().unwrap_or_default();
        for character in text.chars() {
            if character == '\n' {
                self.lines.push(core::mem::take(&mut line));
                continue;
            }
            // Two characters are left between columns.
            if line.len() >= self.width - 2 {
                let space = line.rfind(' ').filter(|&at| at > self.width / 2);
                let rest = line.split_off(space.map_or(line.len(), |at| at + 1));
                self.lines.push(core::mem::replace(&mut line, format!("{INDENT}{rest}")));
            }
            line.push(if character.is_ascii() { character } else { '?' });
        }
        self.lines.push(line);
        self.show(self.pages() - 1, "still checking");
    }

    pub fn pages(&self) -> usize {
        let lines = self.lines.len() - usize::from(self.lines.last().is_some_and(String::is_empty));
        lines.div_ceil(self.rows * self.columns).max(1)
    }

    pub fn show(&mut self, page: usize, state: &str) {
        for place in 0..self.rows * self.columns {
            let line = self.lines.get(page * self.rows * self.columns + place);
            let line = line.cloned().unwrap_or_default();
            let is_marked = ["DIFFERENT", "UNSTEADY"].iter().any(|word| line.contains(word));
            let (column, row) = (place / self.rows, place % self.rows);
            self.write(
                column * self.width,
                row,
                self.width,
                &line,
                if is_marked { MARKED } else { PLAIN },
            );
        }
        let footer = format!("Page {} of {}: {state}", page + 1, self.pages());
        self.write(0, self.rows, self.width * self.columns, &footer, FOOTER);
    }

    /// Fills so many cells of a row with the text, and then with spaces.
    fn write(&mut self, left: usize, row: usize, cells: usize, text: &str, colour: Colour) {
        let characters = text.chars().chain(core::iter::repeat(' '));
        for (x, character) in (left..left + cells).zip(characters) {
            let cell = &mut self.cells[row * self.width * self.columns + x];
            if core::mem::replace(cell, (character, colour)) != (character, colour) {
                self.draw(x, row, character, colour);
            }
        }
    }

    fn draw(&self, cell_x: usize, cell_y: usize, character: char, colour: Colour) {
        let Framebuffer { bytes_per_row, bytes_per_pixel, fields, .. } = self.framebuffer;
        let glyph = get_raster(character, WEIGHT, SIZE);
        let (width, height) = (GLYPH_WIDTH * self.scale, SIZE.val() * self.scale);
        for (x, y) in (0..height).flat_map(|y| (0..width).map(move |x| (x, y))) {
            let ink = glyph.as_ref().and_then(|it| it.pixel(x / self.scale, y / self.scale));
            let channel = |(level, (lowest, bits)): (u8, (u8, u8))| {
                (u32::from(level) * u32::from(ink.unwrap_or(0))) >> (16 - bits) << lowest
            };
            let value = colour.into_iter().zip(fields).map(channel).fold(0, |all, it| all | it);
            let offset =
                (cell_y * height + y) * bytes_per_row + (cell_x * width + x) * bytes_per_pixel;
            let pixel = core::ptr::with_exposed_provenance_mut::<u8>(self.address + offset);
            // SAFETY: the cell is within the framebuffer, which is mapped.
            unsafe {
                if bytes_per_pixel == 4 && pixel.cast::<u32>().is_aligned() {
                    pixel.cast::<u32>().write_volatile(value);
                } else {
                    let bytes = value.to_le_bytes().into_iter().take(bytes_per_pixel);
                    bytes.enumerate().for_each(|(at, byte)| pixel.add(at).write_volatile(byte));
                }
            }
        }
    }
}
