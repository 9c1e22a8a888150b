/* The probe guest: a kernel that writes and hashes its own RAM on command.
 *
 * It reads lines from the first serial port, and answers each with a hexadecimal number:
 *
 *     w FIRST COUNT SEED    fill COUNT pages from page FIRST; seed 0 writes zeros; answers 0
 *     h FIRST COUNT         answers the hash of those pages
 *     a FIRST COUNT CHANGES add a run of pages to the trace; answers its place there
 *     r FIRST COUNT SEED    replay COUNT runs of the trace: fill each, or write what it holds if it does not change
 *
 * CHANGES is 0 for a run that does not change, 1 for one that does, and 2 to fill it with data that compresses.
 *
 * Arguments are hexadecimal too. Pages are 4 KiB, counted from the start of RAM. The first 4,096
 * hold the probe and the VMM's tables. The stand-in VMM knows `w` and `h`.
 *
 * The probe halts while it waits for input.
 */
#include <stdint.h>

enum { SERIAL_DATA = 0x3f8, SERIAL_STATUS = 0x3fd, DATA_READY = 1, WORDS_PER_PAGE = 512, COMPRESSIBLY = 2 };
static const uint64_t ODD = 0x2545f4914f6cdd1d;

/* Sleeps until an interrupt comes. It is in entry.S. */
void halt(void);

static uint8_t port_read(uint16_t port) {
    uint8_t value;
    __asm__ volatile("inb %w1, %b0" : "=a"(value) : "Nd"(port));
    return value;
}

static void send(char byte) {
    __asm__ volatile("outb %b0, %w1" : : "a"(byte), "Nd"(SERIAL_DATA));
}

static char receive(void) {
    /* When a client hangs up, the VMM reports data and has none, which reads as zero. */
    char byte = 0;
    while (!byte)
        if (port_read(SERIAL_STATUS) & DATA_READY)
            byte = port_read(SERIAL_DATA);
        else
            halt();
    return byte;
}

static void send_number(uint64_t number) {
    if (number >> 4)
        send_number(number >> 4);
    number &= 15;
    send(number < 10 ? '0' + number : 'a' + number - 10);
}

static uint64_t fill(uint64_t first, uint64_t end, uint64_t seed) {
    volatile uint64_t *ram = 0;
    for (uint64_t word = first; word < end; word++)
        ram[word] = seed * (word * ODD | 1);
    return 0;
}

static uint64_t hash(uint64_t first, uint64_t end) {
    volatile uint64_t *ram = 0;
    uint64_t sum = 0;
    for (uint64_t word = first; word < end; word++)
        sum = ((sum << 23 | sum >> 41) ^ ram[word]) * ODD + 1;
    return sum;
}

static struct run {
    uint32_t first, count, changes;
} trace[1 << 16];
static uint64_t runs;

static uint64_t add(const uint64_t *arguments) {
    trace[runs] = (struct run){arguments[0], arguments[1], arguments[2]};
    return runs++;
}

static uint64_t replay(uint64_t first, uint64_t count, uint64_t seed) {
    volatile uint64_t *ram = 0;
    for (const struct run *run = trace + first; run < trace + first + count; run++) {
        uint64_t start = (uint64_t)run->first * WORDS_PER_PAGE, end = start + (uint64_t)run->count * WORDS_PER_PAGE;
        if (run->changes == COMPRESSIBLY)
            for (uint64_t word = start; word < end; word++)
                /* Only the top byte of each word is kept. */
                ram[word] = seed * word * word * ODD >> 56;
        else if (run->changes)
            fill(start, end, seed);
        else
            for (uint64_t word = start; word < end; word += WORDS_PER_PAGE)
                /* One access, since a read first would be a fault of its own. */
                __asm__ volatile("orq $0, %0" : "+m"(ram[word]));
    }
    return 0;
}

void probe_main(void) {
    for (;;) {
        uint64_t arguments[4] = {0};
        unsigned at = 0;
        char verb = receive();
        /* The VMM turns a newline that arrives alone into a carriage return. */
        for (char next; (next = receive()) != '\n' && next != '\r';) {
            if (next == ' ')
                at = (at + 1) % 4;
            else
                arguments[at] = arguments[at] << 4 | (next <= '9' ? next - '0' : next - 'a' + 10);
        }
        uint64_t first = arguments[1] * WORDS_PER_PAGE, end = first + arguments[2] * WORDS_PER_PAGE;
        send_number(verb == 'w'   ? fill(first, end, arguments[3])
                    : verb == 'a' ? add(arguments + 1)
                    : verb == 'r' ? replay(arguments[1], arguments[2], arguments[3])
                                  : hash(first, end));
        send('\n');
    }
}
