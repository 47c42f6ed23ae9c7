/* The ends of the files that were written last, which may still be in this node's cache. See lost_node.py. */
#include "guard.h"

enum { CACHED_SECONDS = 60, EARLIER_BYTES = 1024, SAMPLE = 32 };
#define EACH(file) for (struct recent *file = shared->recent; file < shared->recent + RECENT_FILES; file++)

/* Nobody waits, since the holder may have been killed. A write that is left out only shortens the text. */
static bool lock(void) { return !__atomic_exchange_n(&shared->is_recent_locked, 1, __ATOMIC_ACQUIRE); }
static void unlock(void) { __atomic_store_n(&shared->is_recent_locked, 0, __ATOMIC_RELEASE); }

static struct recent *place_for(int fd, uint64_t device, uint64_t inode) {
    struct recent *oldest = shared->recent;
    EACH(file) {
        if (file->time && file->inode == inode && file->device == device) return file;
        if (file->time < oldest->time) oldest = file;
    }
    oldest->time = oldest->start = oldest->end = oldest->fresh = oldest->is_shared = 0;
    oldest->device = device, oldest->inode = inode;
    return path_of(fd, oldest->path) ? oldest : NULL;
}

/* After a write that has ended at `end`. */
void remember(int fd, bool is_log, uint64_t device, uint64_t inode, const char *data, int64_t length,
              int64_t end) {
    if (end < length || !lock()) return;
    struct recent *file = place_for(fd, device, inode);
    if (file) {
        if (file->end != end - length) file->start = end - length, file->is_shared |= file->time != 0;
        file->is_own_log = is_log && !file->is_shared;
        if (file->snapshot != shared->snapshot) file->snapshot = shared->snapshot, file->fresh = 0;
        for (int64_t back = length < TAIL ? length : TAIL; back; back--)
            file->tail[(end - back) % TAIL] = data[length - back];
        file->end = end, file->fresh += length, file->time = read_clock(CLOCK_MONOTONIC);
    }
    unlock();
}

/* The file or folder has a new name. With no `to`, it has been deleted or cut. */
void move_recent(const char *from, const char *to) {
    char path[PATH_MAX];
    EACH(file) {
        const char *rest = file->time ? below(file->path, from) : NULL;
        if (rest && to && join(path, to, "", rest))
            strcpy(file->path, path);
        else if (rest)
            file->time = 0;
    }
}

EXPORT void tp_forget_recent(void) { EACH(file) file->time = 0; }

/* For each file: its inode and size, two flags, the lengths of its path and its last bytes, and those two. */
EXPORT size_t tp_list_recent(char *out) {
    char *next = out;
    int64_t since = read_clock(CLOCK_MONOTONIC) - CACHED_SECONDS * SECOND;
    if (!lock()) return 0;
    EACH(file) {
        if (!file->time) continue;
        int64_t length = file->fresh + EARLIER_BYTES;
        if (length > TAIL) length = file->snapshot == shared->latest ? TAIL : EARLIER_BYTES;
        if (file->time < since) length = SAMPLE;
        if (length > file->end - file->start) length = file->end - file->start;
        int64_t numbers[] = {file->inode,      file->end,          file->time >= since,
                             file->is_own_log, strlen(file->path), length};
        next = mempcpy(mempcpy(next, numbers, sizeof numbers), file->path, numbers[4]);
        for (int64_t place = file->end - length; place < file->end; place++)
            *next++ = file->tail[place % TAIL];
    }
    unlock();
    return next - out;
}
