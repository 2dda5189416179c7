//! Seeded programs in assembly, which use every kind of instruction that the translator treats on its own.
//!
//! Each runs the same instructions however its signals fall. It ends by writing its registers and its data.

use fastrand::Rng;

/// R15 is left out, since it has the address of the data. So is RSP.
const REGISTERS: [[&str; 3]; 14] = [
    ["rax", "eax", "al"],
    ["rcx", "ecx", "cl"],
    ["rdx", "edx", "dl"],
    ["rbx", "ebx", "bl"],
    ["rbp", "ebp", "bpl"],
    ["rsi", "esi", "sil"],
    ["rdi", "edi", "dil"],
    ["r8", "r8d", "r8b"],
    ["r9", "r9d", "r9b"],
    ["r10", "r10d", "r10b"],
    ["r11", "r11d", "r11b"],
    ["r12", "r12d", "r12b"],
    ["r13", "r13d", "r13b"],
    ["r14", "r14d", "r14b"],
];
const CONDITIONS: [&str; 8] = ["o", "b", "e", "be", "s", "p", "l", "le"];
const FUNCTIONS: usize = 5;

/// The handler of faults and traps adds up what it sees, and skips a fault's two bytes. The timer's handler
/// only counts, and adds three instructions with the two of its return.
const FRAME: &str = "
    .intel_syntax noprefix
    .global _start
    .macro handle signal, handler
    lea rax, [rip + \\handler]; mov [rip + action], rax
    mov eax, 13; mov edi, \\signal; lea rsi, [rip + action]; xor edx, edx; mov r10d, 8; syscall
    .endm
    .macro timer microseconds
    lea rsi, [rip + interval]; mov qword ptr [rsi + 8], \\microseconds; mov qword ptr [rsi + 24], \\microseconds
    mov eax, 38; xor edi, edi; xor edx, edx; syscall
    .endm
on_fault:
    add qword ptr [rdx + 168], 2
on_trap:
    .irp offset, 40, 64, 104, 128, 136, 144, 152, 168
    mov rax, [rdx + \\offset]; add [rip + seen], rax; rol qword ptr [rip + seen], 1
    .endr
    ret
on_timer:
    inc qword ptr [rip + ticks]
    ret
restorer:
    mov eax, 15; syscall
_start:
    lea rsp, [rip + stack]; lea r15, [rip + data]
    lea rax, [rip + restorer]; mov [rip + action + 16], rax
    lea rax, [rip + function_0]; mov [rip + pointer], rax
    handle 11, on_fault; handle 4, on_fault; handle 5, on_trap; handle 14, on_timer
    mov eax, 158; mov edi, 0x1002; mov rsi, r15; syscall
    mov eax, 158; mov edi, 0x1001; lea rsi, [r15 + 64]; syscall
    mov eax, 10; lea rdi, [rip + patched]; mov esi, 4096; mov edx, 7; syscall
    timer TIMER
1:  call function_0; call function_1; call function_2; call function_3; call function_4
    .irp register, rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14
    add [rip + seen], \\register; rol qword ptr [rip + seen], 1
    .endr
    dec dword ptr [rip + turns]; jnz 1b
    timer 0
    mov eax, 1; mov edi, 1; lea rsi, [rip + ticks]; mov edx, 16 + 8192; syscall
    mov eax, 60; xor edi, edi; syscall
    .balign 4096
patched:
    lea eax, [rax + 0x11223344]; ret
    .balign 4096
    .data
action: .quad 0, 0x4000004, 0, 0
interval: .quad 0, 0, 0, 0
pointer: .quad 0
turns: .quad TURNS
    .balign 64
    .skip 48
ticks: .quad 0
seen: .quad 0
data: .skip 8192
    .skip 65536
stack:
    .text
";

struct Writer {
    random: Rng,
    labels: u32,
}

/// The source of a program whose main loop has so many `turns`, with a signal every so many `microseconds`.
pub(super) fn source(seed: u64, turns: u32, microseconds: u32) -> String {
    let mut writer = Writer { random: Rng::with_seed(seed), labels: 0 };
    let functions =
        (0..FUNCTIONS).map(|it| format!("function_{it}:\n{}ret\n", writer.statements(30, it, 2)));
    format!(
        ".set TURNS, {turns}; .set TIMER, {microseconds}\n{FRAME}{}",
        String::from_iter(functions)
    )
}

impl Writer {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.random.usize(..choices.len())]
    }

    /// They may call so many functions, and have statements within them to this `depth`.
    fn statements(&mut self, most: usize, callees: usize, depth: u32) -> String {
        (0..self.random.usize(most / 2..=most))
            .map(|_| self.statement(callees, depth) + "\n")
            .collect()
    }

    /// An operand in the data, and the instructions that must come before it.
    fn memory(&mut self) -> (String, String) {
        let (offset, [wide, narrow, byte]) =
            (self.random.u32(..4000), REGISTERS[self.random.usize(..14)]);
        let index = format!("movzx {narrow}, {byte};");
        match self.random.u32(..8) {
            0 => (String::new(), format!("[rip + data + {offset}]")),
            1 => (String::new(), format!("fs:[{offset}]")),
            2 => (index, format!("fs:[{wide} * 4 + {offset}]")),
            3 => (index, format!("[r15 + {wide} * 8 + {offset}]")),
            4 => (format!("lea {wide}, [rip + data + {offset}];"), format!("[{wide}]")),
            5 => (String::new(), format!("[rsp - {}]", 64 + offset % 60)),
            _ => (String::new(), format!("[r15 + {offset}]")),
        }
    }

    fn statement(&mut self, callees: usize, depth: u32) -> String {
        let [[a, a32, a8], [b, b32, _]] = [(); 2].map(|()| REGISTERS[self.random.usize(..14)]);
        let ((before, memory), condition) = (self.memory(), self.pick(&CONDITIONS));
        let operation = self.pick(&["add", "adc", "sub", "sbb", "xor", "cmp", "mov"]);
        let (value, callee) = (self.random.u64(..), self.random.usize(..callees.max(1)));
        self.labels += 1;
        let label = format!(".L{}", self.labels);
        // Signals leave their frames below the stack pointer, so nothing is read there before it is written.
        let before =
            if memory.contains("rsp") { format!("movups {memory}, xmm1;") } else { before };
        match self.random.u32(..36) {
            0 | 1 => format!("mov {a}, {value}"),
            2..=4 => format!("{operation} {a}, {b}"),
            5 => format!("{operation} {a32}, {b32}; cmov{condition} {b}, {a}; set{condition} {a8}"),
            6..=8 => format!("{before} {operation} {a}, {memory}"),
            9..=11 => format!("{before} {operation} {memory}, {}", self.pick(&[a, a32, a8])),
            12 => format!(
                "{operation} [rip + data + 9], ah; lock inc dword ptr [r15 + 1]; xchg {a}, [r15 + 24]"
            ),
            13 => format!(
                "{before} movups xmm0, {memory}; movq xmm1, {a}; paddd xmm0, xmm1; movups {memory}, xmm0"
            ),
            14 => format!(
                "{before} push qword ptr {memory}; push {a}; pop {b}; pop qword ptr [r15 + 40]"
            ),
            15 => format!("mul {b}; cmp {a}, {b}; lock cmpxchg16b [rip + data + 48]"),
            16 => format!(
                "lea rsi, [r15 + 3000]; lea rdi, [r15 + {}]; mov ecx, {}; {}; rep {}; cld",
                2000 + value % 999,
                value % 5 * 9,
                self.pick(&["cld", "std"]),
                self.pick(&["movsb", "movsq", "stosd", "cmpsb", "scasb", "lodsw"])
            ),
            17 => format!(
                "{}; cmp {a}, {b}",
                self.pick(&[
                    "ud2",
                    "int3",
                    "xor eax, eax; mov eax, [rax]",
                    "xor eax, eax; call [rax]"
                ])
            ),
            18 => "mov eax, 24; syscall".into(),
            19 => format!("mov [rip + patched + 2], {a32}; call patched"),
            20 => format!(
                "{}; {operation} {a}, gs:[8]",
                self.pick(&["pushf; popf", "stc", "rdrand ax", "mov eax, 1; cpuid"])
            ),
            21 => format!("mov {a}, rsp; sub {a}, 64; mov rsp, {a}; push {b}; lea rsp, [rsp + 72]"),
            22 => format!("push {a}; call {label}; jmp {label}_; {label}: ret 8; {label}_:"),
            23 | 24 if callees > 0 => format!("call function_{callee}"),
            25 if callees > 0 => format!(
                "lea {a}, [rip + function_{callee}]; mov [r15 + 6000], {a}; call {}",
                self.pick(&[a, "[r15 + 6000]", "fs:[6000]", "[rip + pointer]"])
            ),
            26 => format!(
                "lea {a}, [rip + {label}]; {}; ud2; {label}:",
                self.pick(&[&format!("jmp {a}"), &format!("push {a}; ret")])
            ),
            27 => format!(
                "and ecx, 3; jrcxz {label}_; {label}: add {}, rcx; loop {label}; {label}_:",
                self.pick(&["rax", "r9"])
            ),
            28 | 29 if depth > 0 => format!(
                "push 3; {label}:\n{}dec qword ptr [rsp]; jnz {label}; pop {a}",
                self.statements(5, 0, depth - 1)
            ),
            _ if depth > 0 => {
                format!("j{condition} {label}\n{}{label}:", self.statements(4, callees, depth - 1))
            }
            _ => format!("j{condition} {label}; {label}: lea {a}, [{a} + {b} * 2 + 7]"),
        }
    }
}
