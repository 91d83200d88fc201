/* How the worker gets its steps and reports on them.

   A step is a line: a verb and its arguments, separated by tabs, with %XX for any byte that isn't printable ASCII. A
   benchmark writes each step to a file (0.step, 1.step and so on) and reads the file `events`, so its worker outlives
   the link. A chat sends steps and gets events through the channel, and its worker ends with the link. */
#include "runner.h"

#define FILE_POLL_MS 20
#define TICK_MS 100
#define ALIVE_PERIOD_US 400000

static bool on_channel, host_gone;
static _Atomic bool working;
static Text input;      /* the bytes received, from the start of the step that was taken last */
static size_t taken;    /* the bytes of `input` that belong to that step */
static size_t searched; /* the bytes of `input` that have been searched for the end of a step */
static int64_t step_number;

/* Shows the host that the link works while a step gives no other event. */
static void *tick(void *unused) {
    for (;; sleep_ms(TICK_MS)) {
        if (!working) continue;
        Event moment = event("tick");
        emit_to(&moment, write_channel);
    }
    return unused;
}

void use_channel(void) {
    on_channel = true;
    open_channel();
    Event ready = event("ready");
    emit_to(&ready, write_channel);
    start_thread(tick);
}

/* Writes an `idle` event now and then, because the watcher kills a worker that writes nothing to `events`. */
static void show_life(void) {
    static _Atomic int64_t last_us;
    if (now_us() - last_us < ALIVE_PERIOD_US * (on_channel ? 10 : 1)) return;
    last_us = now_us();
    Event moment = event("idle");
    emit(&moment);
}

void report(Event *event) {
    emit_to(event, on_channel ? write_channel : append_event);
    if (on_channel) show_life();
}

void rest(void) {
    working = false;
    for (size_t i = taken; i < input.size; i++) input.line[i - taken] = input.line[i];
    input.size -= taken;
    searched -= taken;
    taken = 0;
    show_life();
}

/* Adds the next step's file to `input` if it is complete. One that is still arriving has no newline at its end. */
static void read_step_file(void) {
    char name[40];
    char *end = format_number(name, step_number);
    for (const char *suffix = ".step"; (*end++ = *suffix++);) continue;
    int64_t size = file_size(name);
    if (size <= 0) return;
    char *text = allocate((size_t)size);
    size = read_file(name, text, (size_t)size);
    if (size > 0 && text[size - 1] == '\n') {
        add_bytes(&input, text, (size_t)size);
        step_number++;
    }
    release(text);
}

static bool has_step(void) {
    while (searched < input.size && input.line[searched] != '\n') searched++;
    return searched < input.size || host_gone;
}

bool step_waits(int wait_ms) {
    static char buffer[1 << 16];
    while (on_channel && !has_step()) {
        int64_t size = read_channel(buffer, sizeof buffer, wait_ms);
        if (!size) return false;
        size_t kept = 0;
        for (int64_t i = 0; i < size; i++) {
            if (buffer[i]) buffer[kept++] = buffer[i]; /* the host sends NULs only to speed up adb; see adb.py */
        }
        if (kept) add_bytes(&input, buffer, kept);
        host_gone = size < 0;
        if (!kept && !host_gone) return false;
    }
    for (; !has_step(); wait_ms -= FILE_POLL_MS) {
        if (wait_ms <= 0) return false;
        sleep_ms(FILE_POLL_MS);
        read_step_file();
    }
    return true;
}

static int hex_digit(char digit) { return digit <= '9' ? digit - '0' : digit - 'A' + 10; }

/* Splits the waiting step into its fields and decodes them. They last until the next step is taken. */
int take_step(char **field) {
    static char *text;
    if (host_gone) return 0;
    if (text) release(text);
    char *to = field[0] = text = allocate(searched + 1);
    int count = 1;
    for (const char *from = input.line; *from != '\n'; from++, to++) {
        *to = *from;
        if (*from == '%') {
            *to = (char)(hex_digit(from[1]) << 4 | hex_digit(from[2]));
            from += 2;
        } else if (*from == '\t' && count < MAX_FIELDS) {
            *to = 0;
            field[count++] = to + 1;
        }
    }
    *to = 0;
    taken = ++searched;
    working = true;
    return count;
}
