/* Knows which of gloo's buffers are being waited for, so that those waits can be ended. See interruptible.py.
 *
 * Every gloo operation waits in one of two virtual methods. They are wrapped in their class's table.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#define PUBLIC __attribute__((visibility("default")))
#define BUFFER "N4gloo9transport3tcp13UnboundBuffer"
#define RANK_AND_MILLISECONDS "EPiNSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"

enum { MOST_METHODS = 24, SHORTEST_TIMEOUT = 1 };

struct direction {
    bool (*wait)(void *buffer, int *rank, long milliseconds); /* False if aborted. Throws on an error. */
    void (*abort)(void *buffer);
};

struct waiter {
    const struct direction *direction;
    void *buffer;
    struct waiter *next;
};

static struct direction receiving, sending;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct waiter *waiters;
static bool is_given_up;

static bool enter(struct waiter *waiter) {
    pthread_mutex_lock(&lock);
    waiter->next = waiters;
    waiters = waiter;
    bool may_wait = !is_given_up;
    pthread_mutex_unlock(&lock);
    return may_wait;
}

static void leave(struct waiter *waiter) {
    pthread_mutex_lock(&lock);
    struct waiter **link = &waiters;
    while (*link != waiter) link = &(*link)->next;
    *link = waiter->next;
    pthread_mutex_unlock(&lock);
}

static bool wait_for(const struct direction *direction, void *buffer, int *rank, long milliseconds) {
    struct waiter waiter __attribute__((cleanup(leave))) = {direction, buffer, NULL};
    bool is_done = enter(&waiter) && direction->wait(buffer, rank, milliseconds);
    /* Gloo's collectives would take an aborted wait for a finished one. A timeout makes them fail. */
    while (!is_done) is_done = direction->wait(buffer, rank, SHORTEST_TIMEOUT);
    return true;
}

static bool wait_to_receive(void *buffer, int *rank, long milliseconds) {
    return wait_for(&receiving, buffer, rank, milliseconds);
}

static bool wait_to_send(void *buffer, int *rank, long milliseconds) {
    return wait_for(&sending, buffer, rank, milliseconds);
}

static void forget_other_threads(void) {
    pthread_mutex_init(&lock, NULL);
    waiters = NULL;
}

static bool wrap(void **methods, const struct direction *direction, void *wrapper) {
    uintptr_t page = sysconf(_SC_PAGESIZE);
    for (void **method = methods; direction->wait && direction->abort && method < methods + MOST_METHODS; method++) {
        if (*method != direction->wait) continue;
        /* The page stays writable, since it is not known whether it was before. */
        if (mprotect((void *)((uintptr_t)method / page * page), page, PROT_READ | PROT_WRITE)) return false;
        __atomic_store_n(method, wrapper, __ATOMIC_RELEASE);
        return true;
    }
    return false;
}

/* Once. False if this torch does not have those methods. */
PUBLIC bool tp_wrap_waits(void) {
    void *torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    void **methods = torch ? dlsym(torch, "_ZTV" BUFFER "E") : NULL;
    if (!methods) return false;
    receiving.wait = dlsym(torch, "_Z" BUFFER "8waitRecv" RANK_AND_MILLISECONDS);
    receiving.abort = dlsym(torch, "_Z" BUFFER "13abortWaitRecvEv");
    sending.wait = dlsym(torch, "_Z" BUFFER "8waitSend" RANK_AND_MILLISECONDS);
    sending.abort = dlsym(torch, "_Z" BUFFER "13abortWaitSendEv");
    pthread_atfork(NULL, NULL, forget_other_threads);
    return wrap(methods, &receiving, wait_to_receive) && wrap(methods, &sending, wait_to_send);
}

PUBLIC void tp_set_given_up(bool value) {
    pthread_mutex_lock(&lock);
    is_given_up = value;
    for (struct waiter *each = waiters; value && each; each = each->next) each->direction->abort(each->buffer);
    pthread_mutex_unlock(&lock);
}

PUBLIC bool tp_is_waiting(void) {
    return __atomic_load_n(&waiters, __ATOMIC_RELAXED) != NULL;
}
