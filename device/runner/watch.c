/* The watcher: it starts a child, samples its memory and the sensors, and records how it ends. It is a process of its
   own, so that it outlives a child that is killed. */
#include "runner.h"

#define MEMORY_PERIOD_MS 50
#define SENSOR_PERIOD_MS 500
/* The least available memory. A loading model can't use this up between two samples, so the user's apps survive. */
#define FLOOR_BYTES 200000000
#define THRASHING_PERIOD_US 60000000

static char **sensor_files;
/* The bytes that the watcher's two threads have written to `events`. Any others show that the child is alive. */
static _Atomic int64_t sensor_bytes;
static int64_t own_bytes;

/* Samples the sensors on a thread of their own, because reading a battery gauge can block. */
static void *sample_sensors(void *unused) {
    for (;; sleep_ms(SENSOR_PERIOD_MS)) {
        for (char **file = sensor_files; *file; file++) {
            char value[32];
            int64_t size = read_file(*file, value, sizeof value - 1);
            if (size <= 0) continue;
            value[size] = 0;
            Event reading = event("sensor");
            put_number(&reading, "index", file - sensor_files);
            put_text(&reading, "text", value);
            sensor_bytes = sensor_bytes + (int64_t)emit(&reading); /* on Arm, += would call into the NDK */
        }
    }
    return unused;
}

/* A clock that stops while the phone is suspended, so that a suspend doesn't count as a hang. */
static int64_t awake_us(void) { return now_us() - slept_us(); }

/* Returns the reason to end the child for lack of memory, or NULL.

   Android's low-memory killer knows only the processes that were registered with it, which a shell's are not. It would
   end the user's apps one by one, so the watcher ends the child first.

   Weights that are mapped from a file count as available. When they don't fit, the child reads them from storage
   again for every token, and soon has read far more than the RAM could hold. */
static const char *lack_of_memory(Pressure now) {
    static int64_t period_start_us, read_before;
    if (now.available != UNKNOWN && now.available < FLOOR_BYTES) return "floor";
    if (now.total == UNKNOWN || now.child_read == UNKNOWN) return NULL;
    if (now.child_read - read_before > 2 * now.total) return "thrashing";
    if (awake_us() - period_start_us > THRASHING_PERIOD_US) {
        period_start_us = awake_us();
        read_before = now.child_read;
    }
    return NULL;
}

static void sample_memory(int64_t available) {
    Memory memory = child_memory();
    Event sample = event("memory");
    put_number(&sample, "rss", memory.rss);
    put_number(&sample, "anon", memory.anon);
    put_number(&sample, "file", memory.file);
    put_number(&sample, "swap", memory.swap);
    put_number(&sample, "available", available);
    put_text(&sample, "cores", child_cores());
    own_bytes += (int64_t)emit(&sample);
}

#ifdef RUNNER_IN_APP
static void *keep_sampling(void *unused) {
    for (;; sleep_ms(MEMORY_PERIOD_MS)) sample_memory(memory_pressure().available);
    return unused;
}

void watch_self(int pid, char **sensors) {
    adopt(pid);
    sensor_files = sensors;
    if (*sensors) start_thread(sample_sensors);
    start_thread(keep_sampling);
}
#endif

int watch(int64_t silence_s, char **sensors, char **command, bool brief) {
    Event start = event("start");
    int64_t pid = start_child(command);
    put_number(&start, "pid", pid);
    own_bytes += (int64_t)emit(&start);
    sensor_files = sensors;
    if (*sensors) start_thread(sample_sensors);

    Exit exit = {127, UNKNOWN, UNKNOWN};
    const char *reason = NULL;
    int64_t child_bytes = 0;
    int64_t heard_us = awake_us();
    const char *cores = ""; /* for the `exit` event: a short job may choose its cores after its only sample */
    while (pid != UNKNOWN) {
        cores = child_cores();
        if (child_ended(&exit)) break;
        Pressure pressure = memory_pressure();
        if (!brief) sample_memory(pressure.available);
        if (!reason) reason = lack_of_memory(pressure);
        int64_t size = file_size("events");
        int64_t others = size - own_bytes - sensor_bytes;
        if (others > child_bytes) {
            child_bytes = others;
            heard_us = awake_us();
        }
        if (!reason && (size == UNKNOWN || file_size("stop") != UNKNOWN)) reason = "stopped";
        if (!reason && awake_us() - heard_us > silence_s * 1000000) reason = "silent";
        if (reason) kill_child();
        sleep_ms(MEMORY_PERIOD_MS);
    }
    Event end = event("exit");
    put_text(&end, "reason", reason ? reason : "ended");
    put_number(&end, "code", exit.code);
    put_number(&end, "signal", exit.signal);
    put_number(&end, "peak_rss", exit.peak_rss);
    put_text(&end, "cores", cores);
    emit(&end);
    return 0;
}
