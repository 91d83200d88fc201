/* The system's calls of runner.h, for Windows. It uses only the Win32 API, since compiling a C runtime would add
   minutes to an install. */
#include "runner.h"

typedef void *Handle;
typedef uint16_t Wide;
typedef struct {
    uint32_t size;
    Wide *unused_names[3];
    uint32_t unused_window[7], flags;
    uint16_t unused_show[2];
    Handle unused, input, output, error;
} StartupInfo;
typedef struct {
    Handle process, thread;
    uint32_t pid, thread_id;
} ProcessInfo;
typedef struct {
    uint32_t size, page_faults;
    size_t peak_working_set, working_set, others[6];
} MemoryCounters;

#define INVALID_HANDLE ((Handle)-1)
#define GENERIC_READ 0x80000000u
enum { STD_INPUT = -10, STD_OUTPUT = -11, STD_ERROR = -12 };
enum { FILE_APPEND_DATA = 4, SHARE_ALL = 7, OPEN_EXISTING = 3, OPEN_ALWAYS = 4 };
enum { CP_UTF8 = 65001, USE_STD_HANDLES = 0x100, NO_WINDOW = 0x8000000, SEARCH_BESIDE_LIBRARY = 8, MAX_WIDE = 32768 };

#define API __declspec(dllimport)
API void AcquireSRWLockExclusive(Handle *);
API int CloseHandle(Handle);
API Handle CreateFileA(const char *, uint32_t, uint32_t, void *, uint32_t, uint32_t, Handle);
API int CreateProcessW(const Wide *, Wide *, void *, void *, int, uint32_t, void *, const Wide *, StartupInfo *,
                       ProcessInfo *);
API Handle CreateThread(void *, size_t, void *(*)(void *), void *, uint32_t, uint32_t *);
API _Noreturn void ExitProcess(uint32_t);
API Wide *GetCommandLineW(void);
API int GetExitCodeProcess(Handle, uint32_t *);
API int GetFileSizeEx(Handle, int64_t *);
API uint32_t GetLastError(void);
API void *GetProcAddress(Handle, const char *);
API Handle GetProcessHeap(void);
API Handle GetStdHandle(int);
API void *HeapAlloc(Handle, uint32_t, size_t);
API int HeapFree(Handle, uint32_t, void *);
API int K32GetProcessMemoryInfo(Handle, MemoryCounters *, uint32_t);
API Handle LoadLibraryExW(const Wide *, Handle, uint32_t);
API int MultiByteToWideChar(uint32_t, uint32_t, const char *, int, Wide *, int);
API int PeekNamedPipe(Handle, void *, uint32_t, uint32_t *, uint32_t *, uint32_t *);
API int QueryPerformanceCounter(int64_t *);
API int QueryPerformanceFrequency(int64_t *);
API int ReadFile(Handle, void *, uint32_t, uint32_t *, void *);
API void ReleaseSRWLockExclusive(Handle *);
API int SetStdHandle(int, Handle);
API void Sleep(uint32_t);
API int TerminateProcess(Handle, uint32_t);
API uint32_t WaitForSingleObject(Handle, uint32_t);
API int WideCharToMultiByte(uint32_t, uint32_t, const Wide *, int, char *, int, const char *, int *);
API int WriteFile(Handle, const void *, uint32_t, uint32_t *, void *);

static Handle events, channel;
static ProcessInfo child;

int64_t now_us(void) {
    int64_t ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return ticks / per_second * 1000000 + ticks % per_second * 1000000 / per_second;
}

int64_t slept_us(void) { return UNKNOWN; }

void sleep_ms(int ms) { Sleep((uint32_t)ms); }

void *allocate(size_t size) {
    void *block = HeapAlloc(GetProcessHeap(), 0, size);
    if (!block) ExitProcess(3);
    return block;
}

void release(void *block) { HeapFree(GetProcessHeap(), 0, block); }

static void write_to(Handle file, const char *text, size_t size) {
    uint32_t written;
    WriteFile(file, text, (uint32_t)size, &written, NULL);
}

void print_error(const char *text) { write_to(GetStdHandle(STD_ERROR), text, length(text)); }

int64_t read_file(const char *name, char *buffer, size_t capacity) {
    Handle file = CreateFileA(name, GENERIC_READ, SHARE_ALL, NULL, OPEN_EXISTING, 0, NULL);
    if (file == INVALID_HANDLE) return UNKNOWN;
    uint32_t size = 0;
    ReadFile(file, buffer, (uint32_t)capacity, &size, NULL);
    CloseHandle(file);
    return size;
}

int64_t file_size(const char *name) {
    Handle file = CreateFileA(name, GENERIC_READ, SHARE_ALL, NULL, OPEN_EXISTING, 0, NULL);
    if (file == INVALID_HANDLE) return UNKNOWN;
    int64_t size = UNKNOWN;
    GetFileSizeEx(file, &size);
    CloseHandle(file);
    return size;
}

bool open_events(void) {
    events = CreateFileA("events", FILE_APPEND_DATA, SHARE_ALL, NULL, OPEN_ALWAYS, 0, NULL);
    return events != INVALID_HANDLE;
}

void append_event(const char *line, size_t size) { write_to(events, line, size); }

/* Sends later output to the log. That includes LiteRT-LM's, which takes the standard handles only when it is loaded. */
void open_channel(void) {
    channel = GetStdHandle(STD_OUTPUT);
    SetStdHandle(STD_OUTPUT, GetStdHandle(STD_ERROR));
}

/* Polls, because Windows can't wait on an anonymous pipe with a timeout. */
int64_t read_channel(char *buffer, size_t capacity, int wait_ms) {
    uint32_t size = 0;
    for (int64_t until_us = now_us() + wait_ms * 1000;; Sleep(1)) {
        if (!PeekNamedPipe(GetStdHandle(STD_INPUT), NULL, 0, NULL, &size, NULL)) return UNKNOWN;
        if (size) break;
        if (now_us() >= until_us) return 0;
    }
    return ReadFile(GetStdHandle(STD_INPUT), buffer, (uint32_t)capacity, &size, NULL) ? (int64_t)size : UNKNOWN;
}

void write_channel(const char *line, size_t size) {
    static Handle writing;
    uint32_t written;
    AcquireSRWLockExclusive(&writing);
    if (!WriteFile(channel, line, (uint32_t)size, &written, NULL)) ExitProcess(0);
    ReleaseSRWLockExclusive(&writing);
}

void *open_library(const char *path) {
    static Wide wide[MAX_WIDE];
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, MAX_WIDE);
    return LoadLibraryExW(wide, NULL, SEARCH_BESIDE_LIBRARY);
}

void *find_symbol(void *library, const char *name) { return GetProcAddress(library, name); }

const char *library_error(void) {
    static char message[48] = "Windows error ";
    format_number(message + sizeof "Windows error " - 1, GetLastError());
    return message;
}

void start_thread(void *(*run)(void *)) { CreateThread(NULL, 0, run, NULL, 0, NULL); }

/* Windows passes a command line as one string. The child gets the part of this process's line that follows " -- ",
   with its quoting untouched. */
int64_t start_child(char **argv) {
    (void)argv;
    Wide *line = GetCommandLineW();
    for (bool quoted = false; quoted || line[0] != ' ' || line[1] != '-' || line[2] != '-' || line[3] != ' '; line++) {
        if (!*line) return UNKNOWN;
        quoted ^= *line == '"';
    }
    static StartupInfo startup = {.size = sizeof startup, .flags = USE_STD_HANDLES};
    startup.input = GetStdHandle(STD_INPUT);
    startup.output = GetStdHandle(STD_OUTPUT);
    startup.error = GetStdHandle(STD_ERROR);
    if (!CreateProcessW(NULL, line + 4, NULL, NULL, true, NO_WINDOW, NULL, NULL, &startup, &child)) return UNKNOWN;
    return child.pid;
}

static MemoryCounters *counters(void) {
    static MemoryCounters memory;
    return K32GetProcessMemoryInfo(child.process, &memory, sizeof memory) ? &memory : NULL;
}

bool child_ended(Exit *exit) {
    if (WaitForSingleObject(child.process, 0)) return false;
    uint32_t code = 0;
    GetExitCodeProcess(child.process, &code);
    MemoryCounters *memory = counters();
    exit->code = code;
    exit->peak_rss = memory ? (int64_t)memory->peak_working_set : UNKNOWN;
    return true;
}

void kill_child(void) { TerminateProcess(child.process, 1); }

Memory child_memory(void) {
    MemoryCounters *memory = counters();
    return (Memory){memory ? (int64_t)memory->working_set : UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN};
}

const char *child_cores(void) { return ""; }

Pressure memory_pressure(void) { return (Pressure){UNKNOWN, UNKNOWN, UNKNOWN}; }

/* The entry point. The runner's own arguments hold no quotes or spaces; only the paths around them do. */
void mainCRTStartup(void) {
    static char line[3 * MAX_WIDE], *argv[64];
    WideCharToMultiByte(CP_UTF8, 0, GetCommandLineW(), -1, line, sizeof line, NULL, NULL);
    int argc = 0;
    bool quoted = false;
    for (char *at = line; *at && argc < 63; at++) {
        quoted ^= *at == '"';
        if (*at == ' ' && !quoted) *at = 0;
        else if (at == line || !at[-1]) argv[argc++] = at;
    }
    ExitProcess((uint32_t)run(argc, argv));
}
