//! Mirrored balls on a chequered floor, under two lamps.
//!
//! QEMU takes an interrupt only where a branch has led, so it tells apart only real calls. Their
//! names are left short, to fit the README's picture.

use crate::vector::{Vector, square_root};

const BALLS: [Ball; 4] = [
    Ball { centre: Vector(0.0, 1.0, 4.0), radius: 1.0, shine: 0.5 },
    Ball { centre: Vector(-1.9, 0.7, 3.6), radius: 0.7, shine: 0.3 },
    Ball { centre: Vector(1.7, 0.6, 3.2), radius: 0.6, shine: 0.3 },
    Ball { centre: Vector(-0.7, 0.3, 2.4), radius: 0.3, shine: 0.1 },
];
const LAMPS: [Vector; 2] = [Vector(-4.0, 6.0, -1.0), Vector(5.0, 4.0, 1.0)];
/// Keeps a ray from hitting the surface that it leaves.
const NEAREST: f32 = 1e-3;

#[derive(Clone, Copy)]
pub struct Ray {
    pub origin: Vector,
    pub direction: Vector,
}

struct Ball {
    centre: Vector,
    radius: f32,
    shine: f32,
}

struct Hit {
    point: Vector,
    normal: Vector,
    colour: f32,
    shine: f32,
}

/// The brightness that a ray sees, from 0 to about 1.
#[unsafe(no_mangle)]
pub fn trace(ray: Ray, bounces: u32) -> f32 {
    let Some(hit) = nearest_hit(ray) else { return 0.0 };
    let direct = shade(&hit, ray.direction);
    if bounces == 0 {
        return direct;
    }
    let mirrored = Ray { origin: hit.point, direction: ray.direction.reflect(hit.normal) };
    direct * (1.0 - hit.shine) + trace(mirrored, bounces - 1) * hit.shine
}

#[inline(never)]
#[unsafe(no_mangle)]
fn nearest_hit(ray: Ray) -> Option<Hit> {
    let (mut distance, mut nearest) = (distance_to_floor(ray), None);
    for ball in &BALLS {
        let to_ball = ball.distance(ray);
        if to_ball < distance {
            (distance, nearest) = (to_ball, Some(ball));
        }
    }
    let point = ray.origin + ray.direction * distance;
    let (normal, colour, shine) = match nearest {
        Some(ball) => ((point - ball.centre).unit(), 1.2, ball.shine),
        None if distance < 12.0 => (Vector(0.0, 1.0, 0.0), chequer(point), 0.2),
        None => return None,
    };
    Some(Hit { point, normal, colour, shine })
}

#[inline(never)]
#[unsafe(no_mangle)]
fn shade(hit: &Hit, seen_along: Vector) -> f32 {
    let mut light = 0.15;
    for &lamp in &LAMPS {
        let direction = (lamp - hit.point).unit();
        if !is_in_shadow(Ray { origin: hit.point, direction }) {
            light += 0.5 * direction.dot(hit.normal).max(0.0);
            light += highlight(direction.reflect(hit.normal).dot(seen_along));
        }
    }
    light * hit.colour
}

#[inline(never)]
#[unsafe(no_mangle)]
fn is_in_shadow(ray: Ray) -> bool {
    for ball in &BALLS {
        if ball.distance(ray).is_finite() {
            return true;
        }
    }
    false
}

#[inline(never)]
#[unsafe(no_mangle)]
fn highlight(alignment: f32) -> f32 {
    let squared = alignment.max(0.0) * alignment;
    squared * squared * squared * squared * 0.5
}

#[inline(never)]
#[unsafe(no_mangle)]
fn chequer(point: Vector) -> f32 {
    if ((point.0 + 64.0) as i32 + (point.2 + 64.0) as i32) % 2 == 0 { 0.6 } else { 0.15 }
}

#[inline(never)]
#[unsafe(no_mangle)]
fn distance_to_floor(ray: Ray) -> f32 {
    if ray.direction.1 < 0.0 { -ray.origin.1 / ray.direction.1 } else { f32::INFINITY }
}

impl Ball {
    #[inline(never)]
    #[unsafe(export_name = "distance_to_ball")]
    fn distance(&self, ray: Ray) -> f32 {
        let to_centre = self.centre - ray.origin;
        let along = to_centre.dot(ray.direction);
        let inside = self.radius * self.radius - to_centre.dot(to_centre) + along * along;
        if inside < 0.0 {
            return f32::INFINITY;
        }
        let distance = along - square_root(inside);
        if distance > NEAREST { distance } else { f32::INFINITY }
    }
}
