#include "runner.h"

size_t length(const char *text) {
    size_t size = 0;
    while (text[size]) size++;
    return size;
}

bool equal(const char *a, const char *b) {
    while (*a && *a == *b) {
        a++;
        b++;
    }
    return *a == *b;
}

int64_t parse_number(const char *text) {
    while (*text == ' ' || *text == '\t') text++;
    if (*text == '-') return -parse_number(text + 1);
    int64_t number = 0;
    while (*text >= '0' && *text <= '9') number = number * 10 + (*text++ - '0');
    return number;
}

char *format_number(char *to, int64_t number) {
    if (number >= 10) to = format_number(to, number / 10);
    *to++ = (char)('0' + number % 10);
    *to = 0;
    return to;
}

static void put_byte(Event *event, char byte) {
    if (event->size == event->capacity) {
        event->capacity = event->capacity * 2 + 256;
        char *larger = allocate(event->capacity);
        for (size_t i = 0; i < event->size; i++) larger[i] = event->line[i];
        if (event->line) release(event->line);
        event->line = larger;
    }
    event->line[event->size++] = byte;
}

void add_bytes(Text *text, const char *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) put_byte(text, bytes[i]);
}

static void put(Event *event, const char *text) { add_bytes(event, text, length(text)); }

static void put_key(Event *event, const char *key) {
    put(event, event->size ? ",\"" : "{\"");
    put(event, key);
    put(event, "\":");
}

void put_number(Event *event, const char *key, int64_t number) {
    char digits[24];
    if (number >= 0) format_number(digits, number);
    put_key(event, key);
    put(event, number >= 0 ? digits : "null");
}

void put_numbers(Event *event, const char *key, const int *numbers, size_t count) {
    put_key(event, key);
    put(event, "[");
    for (size_t i = 0; i < count; i++) {
        char digits[24];
        format_number(digits, numbers[i]);
        put(event, i ? "," : "");
        put(event, digits);
    }
    put(event, "]");
}

void put_text(Event *event, const char *key, const char *text) {
    put_key(event, key);
    put_byte(event, '"');
    for (; *text; text++) {
        unsigned char byte = (unsigned char)*text;
        if (byte >= ' ' && byte != '"' && byte != '\\') {
            put_byte(event, *text);
        } else {
            put(event, "\\u00");
            put_byte(event, "0123456789abcdef"[byte >> 4]);
            put_byte(event, "0123456789abcdef"[byte & 15]);
        }
    }
    put_byte(event, '"');
}

Event event(const char *kind) {
    Event event = {NULL, 0, 0};
    put_number(&event, "us", now_us());
    put_number(&event, "slept_us", slept_us());
    put_text(&event, "kind", kind);
    return event;
}

size_t emit_to(Event *event, void (*write)(const char *line, size_t size)) {
    put(event, "}\n");
    write(event->line, event->size);
    release(event->line);
    return event->size;
}

/* Appends the event in a single write, so that the watcher's and the worker's lines never mix. */
size_t emit(Event *event) { return emit_to(event, append_event); }
