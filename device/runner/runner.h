/* What the runner's files share. Only posix.c and windows.c call the system, so the rest needs no C library. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define UNKNOWN (-1) /* a reading that this system doesn't give; written as null */

typedef struct {
    int64_t rss, anon, file, swap; /* bytes */
} Memory;

typedef struct {
    int64_t total, available; /* the phone's RAM, in bytes */
    int64_t child_read;       /* what the child has read from storage, not from the page cache */
} Pressure;

typedef struct {
    int64_t code, signal, peak_rss;
} Exit;

/* posix.c or windows.c: the system's calls. The watcher has one child at most. File names are relative to the job's
   folder. */
int64_t now_us(void);
int64_t slept_us(void); /* how much of now_us the system spent suspended */
void sleep_ms(int ms);
void *allocate(size_t size);
void release(void *block);
void print_error(const char *text);
int64_t read_file(const char *name, char *buffer, size_t capacity); /* the bytes read, or UNKNOWN */
int64_t file_size(const char *name);
bool open_events(void);
void append_event(const char *line, size_t size);
/* The channel is the standard input and output that the process was started with. Later output goes to the log. */
void open_channel(void);
int64_t read_channel(char *buffer, size_t capacity, int wait_ms); /* 0 if nothing came; UNKNOWN once it is closed */
void write_channel(const char *line, size_t size); /* from any thread; ends the process if the channel is closed */
void *open_library(const char *path);
void *find_symbol(void *library, const char *name);
const char *library_error(void);
void start_thread(void *(*run)(void *));
int64_t start_child(char **argv); /* its process id, or UNKNOWN */
bool child_ended(Exit *exit);
void kill_child(void);
Memory child_memory(void);
const char *child_cores(void); /* those it may run on, as in "0-3,7"; empty if unknown */
Pressure memory_pressure(void);
/* Only in the app, where the worker measures itself: `adopt` makes this process count as the child. */
void adopt(int pid);
int64_t child_peak(void);

/* text.c: strings, and events, which are lines of JSON that the host reads. */
typedef struct {
    char *line;
    size_t size, capacity;
} Text, Event;

size_t length(const char *text);
bool equal(const char *a, const char *b);
void add_bytes(Text *text, const char *bytes, size_t size);
int64_t parse_number(const char *text);
char *format_number(char *to, int64_t number); /* returns the end, where it put a NUL */
Event event(const char *kind);
void put_number(Event *event, const char *key, int64_t number);
void put_text(Event *event, const char *key, const char *text);
void put_numbers(Event *event, const char *key, const int *numbers, size_t count);
size_t emit(Event *event); /* to the file `events`; returns the bytes written */
size_t emit_to(Event *event, void (*write)(const char *line, size_t size));

/* steps.c: how the worker gets its steps and reports on them, through files or through the channel. */
#define MAX_FIELDS 16
void use_channel(void);
bool step_waits(int wait_ms); /* waits for a step; true if one has come, or if the host has gone */
int take_step(char **field);  /* returns the number of fields, or 0 if the host has gone */
void report(Event *event);
void rest(void); /* call between steps: drops the last step's text, and shows the watcher that the worker lives */

int run(int argc, char **argv);
int watch(int64_t silence_s, char **sensors, char **command, bool brief);
void watch_self(int pid, char **sensors); /* in the app: starts threads that sample memory and the sensors */
int work(int64_t idle_s);
int append(const char *piece, const char *file);
int checksum(const char *name);
