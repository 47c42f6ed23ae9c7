/* Work that a step hands to an older thread or process. Its changes count as the step's. See tasks.py. */
#include "guard.h"

/* What this process has done with each descriptor. An UNUSED one may be inherited, with a full buffer. */
static char used[MOST_DESCRIPTORS];
static int highest;
static int64_t first_task = INT64_MAX;

__thread bool is_holding;

EXPORT bool tp_has_opened(int fd) { return fd >= 0 && fd < MOST_DESCRIPTORS && used[fd] == OPENED; }

int set_used(int fd, enum use use) {
    if (fd < 0 || fd >= MOST_DESCRIPTORS) return fd;
    if (use && fd > highest) highest = fd;
    return used[fd] = use, fd;
}

void forget_tasks(void) { memset(used, 0, highest + 1), first_task = INT64_MAX; }

/* No task flushes an inherited file before it is used, so its first write may hold earlier tasks' text. */
ssize_t buffered_write(int fd, const void *data, size_t length) {
    int64_t own = born;
    if (fd >= 0 && fd < MOST_DESCRIPTORS && !used[fd]) {
        set_used(fd, WRITTEN);
        if (first_task < born) born = first_task;
    }
    ssize_t written = journal_write(fd, data, length, -1);
    born = own;
    return written;
}

/* Fills 4096 places with a count, and the used descriptors that are open for writing to guarded files. */
EXPORT void tp_list_used(int *list) {
    *list = 0;
    for (int fd = 0; fd <= highest && *list < 4095; fd++)
        if (used[fd] && is_followed(fd)) list[++*list] = fd;
}

/* Returns what `born` was. */
EXPORT int64_t tp_set_born(int64_t snapshot) {
    int64_t own = born;
    born = snapshot;
    return own;
}

/* A thread that reads a queue may gather items and write them together. They count from the first. */
EXPORT void tp_take_item(void) {
    if (!is_holding || shared->snapshot < born) born = shared->snapshot;
    is_holding = is_journalling();
}

/* In a pool's process, before a task. No snapshot closes the mappings there. */
EXPORT void tp_begin_process_task(void) {
    if (born < first_task) first_task = born;
    catch_up();
    renew_mappings();
}
