/* The probe guest: a kernel that writes and hashes its own RAM on command.
 *
 * It reads lines from the first serial port, and answers each with a hexadecimal number:
 *
 *     w FIRST COUNT SEED    fill COUNT pages from page FIRST; seed 0 writes zeros; answers 0
 *     h FIRST COUNT         answers the hash of those pages
 *
 * Arguments are hexadecimal too. Pages are 4 KiB, counted from the start of RAM. The first 4,096
 * hold the probe and the VMM's tables. The stand-in VMM speaks the same language.
 */
#include <stdint.h>

enum { SERIAL_DATA = 0x3f8, SERIAL_STATUS = 0x3fd, DATA_READY = 1, WORDS_PER_PAGE = 512 };
static const uint64_t ODD = 0x2545f4914f6cdd1d;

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
        send_number(verb == 'w' ? fill(first, end, arguments[3]) : hash(first, end));
        send('\n');
    }
}
