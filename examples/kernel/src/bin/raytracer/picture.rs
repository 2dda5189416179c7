//! The scene in characters. Each CPU takes the next row that nobody has.

use crate::scene::{Ray, trace};
use crate::vector::Vector;
use core::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};
use kernel::console;

const SHADES: &[u8] = b" .:-=+*#%@";
const BOUNCES: u32 = 3;
const EYE: Vector = Vector(0.0, 1.3, 0.0);

pub struct Picture {
    width: usize,
    height: usize,
    /// Each character is the mean of a square of rays, with so many on a side.
    rays: usize,
    next_row: AtomicUsize,
    characters: [AtomicU8; 4096],
}

impl Picture {
    pub fn new(width: usize, height: usize, rays: usize) -> Self {
        let characters = [const { AtomicU8::new(0) }; _];
        Self { width, height, rays, next_row: AtomicUsize::new(0), characters }
    }

    pub fn render(&self) {
        while let row = self.next_row.fetch_add(1, Relaxed)
            && row < self.height
        {
            for column in 0..self.width {
                let shade = (self.brightness(column, row) * SHADES.len() as f32) as usize;
                let character = SHADES[shade.min(SHADES.len() - 1)];
                self.characters[row * self.width + column].store(character, Relaxed);
            }
        }
    }

    pub fn print(&self) {
        for row in self.characters.chunks(self.width).take(self.height) {
            row.iter().for_each(|character| console::write(&[character.load(Relaxed)]));
            console::write(b"\n");
        }
    }

    fn brightness(&self, column: usize, row: usize) -> f32 {
        let mut sum = 0.0;
        for y in row * self.rays..(row + 1) * self.rays {
            for x in column * self.rays..(column + 1) * self.rays {
                sum += trace(self.camera_ray(x, y), BOUNCES);
            }
        }
        sum / (self.rays * self.rays) as f32
    }

    fn camera_ray(&self, x: usize, y: usize) -> Ray {
        let across = x as f32 / (self.width * self.rays) as f32;
        let down = y as f32 / (self.height * self.rays) as f32;
        Ray { origin: EYE, direction: Vector(1.6 * across - 0.8, 0.3 - down, 1.0).unit() }
    }
}
