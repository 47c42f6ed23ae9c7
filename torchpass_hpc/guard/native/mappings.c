/* Writes through shared mappings of files, for which no call is made.
 *
 * From each snapshot on, such a mapping is read-only. The first write to a page traps, the page goes into the
 * journal, and the write goes ahead. A mapping that is only read costs nothing.
 */
#include "guard.h"

#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/socket.h>

/* Each writable stretch splits the mapping, and the kernel allows a process about 65,000 pieces. */
enum { MOST_MAPPINGS = 1 << 16, MOST_PIECES = 8192 };
#define EACH(one)                                                                                            \
    for (struct mapping *one = mappings; one < mappings + count; one++)                                      \
        if (one->end)

static struct mapping {
    char *start, *end, *path;
    char *low, *high; /* of the pages that have trapped since the snapshot */
    uint64_t *pages;  /* a bit for each of those */
    off_t offset;
    uint64_t inode;
    int64_t made_after; /* Undoing the file's creation undoes all writes since that snapshot. */
    int64_t trapped;    /* bytes, in this step */
    bool can_trap, is_open;
} mappings[MOST_MAPPINGS];
static int count, pieces;
static pid_t worker; /* None in another program than the worker and its forks. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sigaction scripts; /* What would handle SIGSEGV without the guard. */
static bool is_handling;

static struct mapping *mapping_at(const char *address) {
    EACH(each) if (each->start <= address && address < each->end) return each;
    return NULL;
}

static bool is_new(const struct mapping *mapping) { return mapping->made_after == shared->snapshot; }

static void open_pages(struct mapping *mapping, const char *start, const char *end) {
    start -= (uintptr_t)start % getpagesize();
    if (mprotect((void *)start, end - start, PROT_READ | PROT_WRITE))
        mprotect(mapping->start, mapping->end - mapping->start, PROT_READ | PROT_WRITE);
    mapping->is_open = true, pieces++;
}

static void close_pages(struct mapping *mapping) {
    mapping->is_open = false;
    mprotect(mapping->start, mapping->end - mapping->start, PROT_READ);
}

static void note_bytes(struct mapping *mapping, const char *start, int64_t length, bool has_content) {
    if (is_journalling() && !is_new(mapping))
        journal_mapped(mapping->path, mapping->inode, mapping->offset + (start - mapping->start),
                       has_content ? start : NULL, length);
}

/* A page that has trapped may have been written at any time until now, which other ranks must know. */
static void note_trapped_pages(struct mapping *mapping) {
    if (!mapping->high) return;
    int64_t size = getpagesize(), first = -1, end = (mapping->high - mapping->start + size - 1) / size;
    for (int64_t page = (mapping->low - mapping->start) / size; page <= end; page++) {
        uint64_t *word = &mapping->pages[page / 64], bit = 1ULL << page % 64;
        if (*word & bit)
            *word &= ~bit, first = first < 0 ? page : first;
        else if (first >= 0)
            note_bytes(mapping, mapping->start + first * size, (page - first) * size, false), first = -1;
        else if (!*word)
            page |= 63;
    }
    mapping->high = NULL;
    tp_send(false);
}

/* ---- The trap ---- */

static void pass_on(int number, siginfo_t *details, void *context) {
    struct sigaction action = scripts;
    if (action.sa_flags & SA_RESETHAND) scripts.sa_handler = SIG_DFL;
    if (action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN)
        return action.sa_sigaction(number, details, context);
    bool was_sent = details->si_code <= 0; /* A fault comes again by itself. */
    if (was_sent && action.sa_handler == SIG_IGN) return;
    REAL(sigaction)(number, &action, NULL);
    if (was_sent) raise(number);
}

static void on_fault(int number, siginfo_t *details, void *context) {
    struct mapping *mapping = details->si_code == SEGV_ACCERR ? mapping_at(details->si_addr) : NULL;
    if (!mapping || !mapping->can_trap) return pass_on(number, details, context);
    int error = errno, size = getpagesize();
    char *start = (char *)details->si_addr - (uintptr_t)details->si_addr % size, *end = start + size;
    /* So much is too dear to keep. The record then says that it cannot be undone. */
    bool is_too_much = ADD(mapping->trapped, size) > LARGEST_OVERWRITE;
    if (is_too_much) start = mapping->start, end = mapping->end;
    int64_t own = born;
    if (getpid() == worker) born = INT64_MAX; /* The threads of torch's pools write for the step. */
    note_bytes(mapping, start, end - start, true);
    born = own;
    tp_send(false);
    for (int64_t page = (start - mapping->start) / size; mapping->start + page * size < end; page++)
        __atomic_fetch_or(&mapping->pages[page / 64], 1ULL << page % 64, __ATOMIC_SEQ_CST);
    if (!mapping->high || start < mapping->low) mapping->low = start;
    if (end > mapping->high) mapping->high = end;
    if (pieces > MOST_PIECES) close_pages(mapping), pieces = 0;
    open_pages(mapping, start, end);
    errno = error;
}

static void install_handler(void) {
    struct sigaction action = {.sa_sigaction = on_fault,
                               .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK | SA_RESTART};
    if (!is_handling) is_handling = !REAL(sigaction)(SIGSEGV, &action, &scripts);
}

EXPORT int sigaction(int number, const struct sigaction *action, struct sigaction *earlier) {
    if (number != SIGSEGV || !is_handling || is_vforked()) return REAL(sigaction)(number, action, earlier);
    struct sigaction old = scripts;
    if (action) scripts = *action;
    if (earlier) *earlier = old;
    return 0;
}

EXPORT sighandler_t signal(int number, sighandler_t handler) {
    struct sigaction action = {.sa_handler = handler}, earlier;
    if (number != SIGSEGV || !is_handling) return REAL(signal)(number, handler);
    return sigaction(number, &action, &earlier) ? SIG_ERR : earlier.sa_handler;
}

EXPORT void tp_close_mappings(void) {
    if (!is_journalling() || !(worker || born != NO_SNAPSHOT)) return; /* Nor in the set-up's programs. */
    int error = errno;
    pthread_mutex_lock(&lock);
    EACH(each) if (each->is_open && each->can_trap && !is_new(each)) install_handler(), close_pages(each);
    pieces = 0;
    pthread_mutex_unlock(&lock);
    errno = error;
}

/* Before each step. */
void mark_mappings(int64_t snapshot) {
    if (!worker) worker = getpid();
    pthread_mutex_lock(&lock);
    EACH(each) {
        each->trapped = 0;
        if (is_journalling() && (each->high || is_new(each))) note_activity();
        if (snapshot == shared->snapshot) continue;
        note_trapped_pages(each);
        if (snapshot == NO_SNAPSHOT) open_pages(each, each->start, each->end);
        each->made_after = NO_SNAPSHOT;
    }
    pthread_mutex_unlock(&lock);
}

/* Before each task of a pool's process. A rollback begins a new generation. */
void renew_mappings(void) {
    static int64_t snapshot = NO_SNAPSHOT, generation;
    if (!is_journalling()) return;
    EACH(each) each->trapped = 0;
    if (snapshot == shared->snapshot && generation == shared->generation) return;
    snapshot = shared->snapshot, generation = shared->generation;
    EACH(each) each->made_after = NO_SNAPSHOT;
    tp_close_mappings();
}

/* ---- Writes that are announced ---- */

/* Notes just those bytes. `tp_send` must follow, then the write, then `tp_close_mappings`. */
EXPORT bool tp_announce(const char *start, int64_t length) {
    struct mapping *mapping = length > 0 ? mapping_at(start) : NULL;
    if (!mapping) return false;
    if (length > mapping->end - start) length = mapping->end - start;
    note_bytes(mapping, start, length, true);
    if (pieces > MOST_PIECES)
        open_pages(mapping, mapping->start, mapping->end);
    else
        open_pages(mapping, start, start + length);
    return true;
}

static bool announce_parts(const struct iovec *parts, size_t number) {
    bool is_mapped = false;
    for (size_t part = 0; count && parts && part < number && part < IOV_MAX; part++)
        is_mapped |= tp_announce(parts[part].iov_base, parts[part].iov_len);
    if (is_mapped) tp_send(false);
    return is_mapped;
}

/* The kernel's own writes do not trap, but fail. Another thread may close the pages while the call waits. */
#define FILL(parts, number, call)                                                                            \
    ({                                                                                                       \
        ssize_t result;                                                                                      \
        bool is_mapped;                                                                                      \
        int tries = 8;                                                                                       \
        do is_mapped = announce_parts(parts, number), result = call;                                         \
        while (is_mapped && result < 0 && errno == EFAULT && --tries);                                       \
        if (is_mapped) tp_close_mappings();                                                                  \
        result;                                                                                              \
    })
#define FILL_ONE(buffer, size, call) FILL((&(struct iovec){buffer, size}), 1, call)

EXPORT ssize_t read(int fd, void *buffer, size_t size) {
    return FILL_ONE(buffer, size, REAL(read)(fd, buffer, size));
}
EXPORT ssize_t pread(int fd, void *buffer, size_t size, off_t offset) {
    return FILL_ONE(buffer, size, REAL(pread)(fd, buffer, size, offset));
}
EXPORT size_t fread(void *buffer, size_t size, size_t number, FILE *stream) {
    return FILL_ONE(buffer, size * number, REAL(fread)(buffer, size, number, stream));
}
EXPORT ssize_t recv(int fd, void *buffer, size_t size, int flags) {
    return FILL_ONE(buffer, size, REAL(recv)(fd, buffer, size, flags));
}
EXPORT ssize_t readv(int fd, const struct iovec *parts, int number) {
    return FILL(parts, number, REAL(readv)(fd, parts, number));
}
EXPORT ssize_t preadv(int fd, const struct iovec *parts, int number, off_t offset) {
    return FILL(parts, number, REAL(preadv)(fd, parts, number, offset));
}
EXPORT ssize_t preadv2(int fd, const struct iovec *parts, int number, off_t offset, int flags) {
    return FILL(parts, number, REAL(preadv2)(fd, parts, number, offset, flags));
}
EXPORT ssize_t recvmsg(int fd, struct msghdr *message, int flags) {
    return FILL(message->msg_iov, message->msg_iovlen, REAL(recvmsg)(fd, message, flags));
}
ALSO(pread, pread64);
ALSO(preadv, preadv64);
ALSO(preadv2, preadv64v2);

/* ---- The table ---- */

static void add_mapping(struct mapping mapping, size_t length) {
    pthread_mutex_lock(&lock);
    struct mapping *place = mappings;
    while (place < mappings + count && place->end) place++;
    if (place < mappings + MOST_MAPPINGS && (mapping.pages = calloc(length / getpagesize() / 64 + 2, 8))) {
        mapping.end = NULL, mapping.low = mapping.high = NULL, mapping.is_open = true;
        *place = mapping;
        __atomic_store_n(&place->end, mapping.start + length, __ATOMIC_SEQ_CST);
        count += place == mappings + count;
    }
    pthread_mutex_unlock(&lock);
    tp_close_mappings();
}

/* Whether Python or torch maps a file that it has opened by its path, and not with shm_open. */
static bool is_scripts(int fd, void *caller) {
    Dl_info found;
    if (!tp_has_opened(fd) || !dladdr(caller, &found) || !found.dli_fname) return false;
    const char *name = basename(found.dli_fname);
    return strstr(name, "mmap.") == name || strstr(name, "python") == name || strstr(name, "libpython") ||
           strstr(name, "libtorch_cpu") || strstr(name, "libffi") || strstr(name, "_ctypes");
}

/* Other memory in /dev/shm is how live processes talk. So are SQLite's index and LMDB's table of readers. */
void follow_mapping(char *start, size_t length, int fd, off_t offset, void *caller) {
    char path[PATH_MAX];
    struct stat status;
    struct flock held = {.l_type = F_WRLCK};
    int error = errno;
    if (!raw_fstat(fd, &status) && S_ISREG(status.st_mode) && status.st_nlink && path_of(fd, path) &&
        is_guarded(path)) {
        bool is_locked = !syscall(SYS_fcntl, fd, F_OFD_GETLK, &held) && held.l_type != F_UNLCK;
        const char *name = strrchr(path, '/');
        bool is_live = (below(path, "/dev") && !is_scripts(fd, caller)) ||
                       (is_locked && (strstr(name, "-shm") || strstr(name, "lock")));
        struct mapping mapping = {.start = start, .offset = offset, .inode = status.st_ino};
        mapping.can_trap = !is_live, mapping.made_after = made_after(fd);
        if ((mapping.path = strdup(path))) add_mapping(mapping, length);
    }
    errno = error;
}

/* Whatever stays of a mapping is writable again. */
void forget_mappings(char *start, size_t length) {
    EACH(each) if (each->start < start + length && start < each->end) {
        note_trapped_pages(each);
        pthread_mutex_lock(&lock);
        void *path = each->path, *pages = each->pages;
        if (each->start < start || start + length < each->end) open_pages(each, each->start, each->end);
        each->end = NULL;
        pthread_mutex_unlock(&lock);
        free(path), free(pages);
    }
}

void move_mappings(const char *from, const char *to) {
    char path[PATH_MAX], *copy;
    EACH(each) { /* The old name is not freed, since another thread may be reading it. */
        const char *rest = below(each->path, from);
        if (rest && join(path, to, "", rest) && (copy = strdup(path))) each->path = copy;
    }
}

/* Python's mmap keeps a descriptor, as native code would. All changes to such a file go back together. */
bool has_mapping(const char *path) {
    EACH(each) if (each->can_trap && !strcmp(each->path, path)) return true;
    return false;
}

void unlock_mappings(void) { lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

EXPORT bool tp_is_mapped(const char *address) { return mapping_at(address); }

EXPORT int munmap(void *start, size_t length) {
    forget_mappings(start, length);
    return is_loaded ? REAL(munmap)(start, length) : syscall(SYS_munmap, start, length);
}

EXPORT void *mremap(void *start, size_t length, size_t new_length, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    void *wanted = flags & MREMAP_FIXED ? va_arg(rest, void *) : NULL;
    va_end(rest);
    struct mapping *known = mapping_at(start), copy = {0};
    if (known) {
        copy = *known, copy.path = strdup(known->path), copy.offset += (char *)start - known->start;
        known->can_trap = false;
        open_pages(known, known->start, known->end); /* The kernel moves only what is in one piece. */
        forget_mappings(start, length);
    }
    char *moved = is_loaded ? REAL(mremap)(start, length, new_length, flags, wanted)
                            : (void *)syscall(SYS_mremap, start, length, new_length, flags, wanted);
    copy.start = moved == MAP_FAILED ? start : moved;
    if (copy.path) add_mapping(copy, moved == MAP_FAILED ? length : new_length);
    return moved;
}
