/* The write guard: a library that is preloaded into every worker and the programs that it starts.
 *
 *   calls.c     the C library's functions, each reduced to one of a few operations
 *   view.c      what a set-up finds, and a replacement's private view of the files
 *   journal.c   what training changes, so that a rollback can undo it
 *   mappings.c  the same for writes through a mapping
 *   tasks.c     which step the work of an older thread or process belongs to
 *   spool.c     the journal's way to the state directory
 *   recent.c    what a lost node may not have sent to the file server
 *   originals.c the user's files as they were before a run of `torchpass verify`
 *   shared.c    the memory that a rank's processes share, and paths
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

/* The oldest version, so that the library also loads in a container with an older glibc. */
#if defined(__x86_64__)
__asm__(".symver dlsym,dlsym@GLIBC_2.2.5");
__asm__(".symver dladdr,dladdr@GLIBC_2.2.5");
#elif defined(__aarch64__)
__asm__(".symver dlsym,dlsym@GLIBC_2.17");
__asm__(".symver dladdr,dladdr@GLIBC_2.17");
#endif

#define EXPORT __attribute__((visibility("default")))
#define REAL(name)                                                                                           \
    ({                                                                                                       \
        static void *next;                                                                                   \
        (__typeof__(&name))(next ? next : (next = dlsym(RTLD_NEXT, #name)));                                 \
    })
/* A second name for the same function, without the header's other types for it. */
#define ALSO(name, other)                                                                                    \
    EXPORT extern __typeof__(name) also_##other __asm__(#other) __attribute__((alias(#name)))
#define SECOND 1000000000LL
#define ADD(place, amount) __atomic_fetch_add(&(place), amount, __ATOMIC_SEQ_CST)

/* library.py has the same constants and structures. */
enum {
    UNGUARDED = 1 << 0, /* a folder that is left alone, with all under it */
    OWN = 1 << 1,       /* really made by this replacement, with all under it */
    GONE = 1 << 2,      /* deleted in the view only */
    PRIVATE = 1 << 3,   /* stands in the private folder */
    ALIAS = 1 << 4,     /* its private entry is a link to the content, which has not been copied */
    LAZY = 1 << 5,      /* opened for writing, but too large to copy before it is written to */
    CREATED = 1 << 6,   /* made by the original's set-up */
    REMOVED = 1 << 7,   /* and deleted since */
    UNLISTED = 1 << 8,  /* not in its folder when the original's set-up listed that */
    MISSED = 1 << 9,    /* sought in vain by this set-up */
    UNDONE = 1 << 10,   /* a folder that a rollback has removed */
    REPEATED = 1 << 11, /* changed by a step that runs again, and not undone */
    EXPLAINED = 1 << 12, /* needs no note that a lost node may have written it */
    NATIVE = 1 << 13,   /* kept open by native code, which a rollback does not take back */
    APPENDED = 1 << 14, /* its private copy was made for appending, from `listings` bytes on */
    NEW_DISK = 1 << 15, /* a node's own disk, which holds nothing of the job's yet */
    MOUNT = 1 << 16,    /* where a NEW_DISK ends */
    TRASH = 1 << 17,    /* a folder for deleted files, outside the state directory */
    UNNOTED = 1 << 18,  /* a folder that a lost node may have made, and that no step has made again yet */
    UNKEPT = 1 << 19,   /* a folder whose originals are not kept: a cache, or the launcher's own */
};
enum { RECORDING = 1, UP = 2, HIDING = 4, NOTING_READS = 8 };
enum { ENTRIES = 1 << 18, NOTES = 1 << 24, MOST_DESCRIPTORS = 1 << 16, NO_SNAPSHOT = -1 };
enum { RECENT_FILES = 32, TAIL = 1 << 14, LARGEST_OVERWRITE = 64 << 20 };
#define TRASH_PREFIX ".torchpass-trash-"
#define MAGIC 0x7470677561726431

struct entry {
    uint64_t key;
    uint32_t flags;
    int32_t misses;   /* how many more lookups fail */
    int32_t listings; /* how many more listings leave out what is UNLISTED */
    int32_t repeated; /* where in `notes` the lines stand that a rollback has left in this file */
};

struct recent {
    uint64_t device, inode;
    int64_t time, snapshot, fresh; /* of the latest write, and the bytes since that snapshot */
    int64_t start, end;            /* of the latest writes that followed on each other */
    int64_t is_own_log; /* It was open across a snapshot or for appending, and nobody else has added to it. */
    int64_t is_shared;
    char path[PATH_MAX], tail[TAIL];
};

struct shared {
    uint64_t magic;
    int64_t snapshot; /* the boundary of the latest one, or none while changes are not noted */
    int64_t gap;      /* the latest snapshot after which a change could not be noted at all */
    int64_t latest;   /* like `snapshot`, but never none again */
    int64_t step;     /* how many optimizer steps the rank has finished */
    int64_t unnoted_from, unnoted_until; /* when a lost node may have written without a note */
    uint32_t mode, generation, segment, noted, opens, trashed, repeats;
    uint32_t journalled;       /* about how many kilobytes the current segment has */
    uint32_t posted, answered; /* requests to the spool's thread */
    uint32_t is_served, is_recent_locked;
    int64_t does_more;   /* than add lines to logs */
    int64_t failure;     /* errno, while records do not reach the state directory */
    uint64_t device;     /* the state directory's */
    uint64_t streams[4]; /* device and inode of the worker's standard output and error */
    uint64_t machine;    /* tells this running kernel from others */
    char private_folder[PATH_MAX], journal[PATH_MAX], trash[PATH_MAX], library[PATH_MAX], originals[PATH_MAX];
    char address[64], spool[64], writer[64], trash_name[64], node[256];
    struct recent recent[RECENT_FILES];
    struct entry entries[ENTRIES];
    char notes[NOTES];
};

extern struct shared *shared;
static inline bool in_mode(uint32_t mode) { return shared && (shared->mode & mode); }
static inline bool is_journalling(void) { return shared && shared->snapshot != NO_SNAPSHOT; }
static inline bool is_keeping(void) { return shared && *shared->originals; }
static inline int fail(int error) {
    errno = error;
    return -1;
}

static inline int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

/* The guard's own calls go straight to the kernel. */
static inline int raw_open(const char *path, int flags, int mode) {
    return syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, mode);
}
static inline int raw_stat(int folder, const char *path, struct stat *status, int flags) {
    return syscall(SYS_newfstatat, folder, path, status, flags);
}
static inline int raw_lstat(const char *path, struct stat *status) {
    return raw_stat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
static inline int raw_fstat(int fd, struct stat *status) { return syscall(SYS_fstat, fd, status); }
static inline int raw_unlink(const char *path) { return syscall(SYS_unlinkat, AT_FDCWD, path, 0); }
static inline int raw_close(int fd) { return syscall(SYS_close, fd); }
static inline bool exists(const char *path) {
    struct stat status;
    return !raw_lstat(path, &status);
}

/* A note's letter says what has happened to its path:
 *   M missed      F found after all    C created    R removed since    L listed, with its names
 *   X executed    O opened to read     G gone       P mapped privately D made to hold renamed files
 *   T used as a trash                  U met by a step, and written while notes were lost */

/* calls.c */
extern bool is_loaded;
bool is_vforked(void);

/* shared.c */
uint64_t hash_of(const char *path);
struct entry *tp_entry(const char *path, bool adds);
uint32_t flags_of(const char *path);
uint32_t inherited_flags(const char *path);
int set_flags(const char *path, uint32_t set, uint32_t cleared);
void note(char kind, const char *path, const char *more);
bool join(char *out, const char *first, const char *separator, const char *second);
const char *below(const char *path, const char *folder);
bool read_link(const char *path, char *out);
bool path_of(int fd, char *out);
bool is_users(const char *path);
bool is_guarded(const char *path);
bool resolve_any(int folder, const char *path, bool follows, char *out);
bool resolve(int folder, const char *path, bool follows, char *out);
void make_parents(const char *path, mode_t mode);
int copy_file(const char *from, const char *to);
int reopen(int fd, const char *path, int flags);
int each_name(const char *folder, int (*visit)(const char *name, void *context), void *context);

/* view.c */
const char *look_up(int folder, const char *path, int *flags, char *buffer);
void note_lookup(int folder, const char *path, bool follows, bool is_found);
void note_made(const char *path);
void note_removed(const char *path);
void disguise(int fd, const char *private_path, uint64_t *device, uint64_t *inode);
bool is_database(const char *path);
int view_open(const char *path, int flags, mode_t mode, bool may_be_lazy);
int view_mkdir(const char *path, mode_t mode);
int view_remove(const char *path, int flags);
int view_rename(const char *from, const char *to, unsigned flags);
int view_link(const char *target, const char *path, bool is_symbolic);
const char *view_for_attributes(int folder, const char *path, int flags, char *buffer);
bool is_lazy(int fd);
bool make_writable(int fd);
void begin_listing(DIR *stream);
struct dirent *view_readdir(DIR *stream);
void end_listing(DIR *stream);
void tp_leave_view(void);

/* journal.c */
enum change { APPEND = 1, WRITE, RESIZE, CREATE, REPLACE, UNLINK, MKDIR, RMDIR, RENAME, SNAPSHOT };
extern __thread int64_t born __attribute__((tls_model("initial-exec")));
void note_use(const char *path, bool writes);
void journal_name(enum change change, const char *path, const char *other);
void journal_removal(const char *path);
int journal_open(const char *path, int flags, mode_t mode);
void journal_resize(int fd, off_t length);
ssize_t journal_write(int fd, const void *data, size_t length, off_t offset);
void journal_mapped(const char *path, uint64_t inode, int64_t offset, const void *old, int64_t length);
void note_activity(void);
void note_if_unexplained(int folder, const char *path);
bool is_unnoted_folder(const char *path);
bool is_followed(int fd);
int64_t made_after(int fd);
void note_unseen_writes(int fd);
void forget_descriptor(int fd);
void follow_stream(int fd);
bool is_forgiven(const char *path);
bool makes_room(int fd, const char *path);
void catch_up(void);

/* mappings.c */
void follow_mapping(char *start, size_t length, int fd, off_t offset, void *caller);
void forget_mappings(char *start, size_t length);
void move_mappings(const char *from, const char *to);
bool has_mapping(const char *path);
void mark_mappings(int64_t snapshot);
void renew_mappings(void);
void unlock_mappings(void);
void tp_close_mappings(void);

/* tasks.c */
/* The thread has taken an item from a queue, and has changed no file since. */
extern __thread bool is_holding __attribute__((tls_model("initial-exec")));
enum use { UNUSED, WRITTEN, OPENED };
bool tp_has_opened(int fd);
int set_used(int fd, enum use use);
void forget_tasks(void);
ssize_t buffered_write(int fd, const void *data, size_t length);

/* spool.c */
void add_to_spool(const struct iovec *parts, int count);
bool is_spool_full(void);
void forget_spool(int fd);
bool tp_send(bool insists);
void tp_start_sending(int fd);

/* stamps.c */
enum stamp_state { NO_STAMP, STAMP_MATCHES, STAMP_DIFFERS };
enum stamp_state check_stamp(int fd, const struct stat *status);
void write_stamp(int fd, const struct stat *status);
int64_t size_if_own(int fd);
void renew_stamp(int fd, int64_t largest_size);
int flush_and_stamp(FILE *stream, int (*flush)(FILE *));

/* originals.c */
bool entry_path(char *out, uint64_t number, const char *kind);
uint64_t local_disk_of(int fd);
int keep_original(int folder, const char *path, int flags, bool writes);
void keep_absence(const char *path);
int keep_for_rename(int from_folder, const char *from, int to_folder, const char *to, unsigned flags);
bool defers_keeping(int folder, const char *path, int flags);

/* python.c */
void follow_python(const char *opened);

/* recent.c */
void remember(int fd, bool is_log, uint64_t device, uint64_t inode, const char *data, int64_t length,
              int64_t end);
void move_recent(const char *from, const char *to);
