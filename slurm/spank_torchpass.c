/*
 * Gives sbatch and salloc two options, and shows a batch script its counts without the spares.
 * SPANK cannot change a job's size: torchpass.lua does that.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

SPANK_PLUGIN(torchpass, 1)

/* The node count before spares were added. sbatch exports SLURM_* even under --export=NONE. */
#define ASKED_NODES "SLURM_TORCHPASS_NODES"
/* The nodes that the batch script's counts leave out. The filter adds them to its sruns. */
#define HIDDEN_SPARES "SLURM_TORCHPASS_SPARES"

static bool is_asked_for;

static int take_option(int value, const char *argument, int remote)
{
    is_asked_for = true;
    return 0;
}

static struct spank_option options[] = {
    {"torchpass-spares", "N", "add N spare nodes for torchpass-run, and set --no-kill", 1, 0, take_option},
    {"torchpass", NULL, "the same, with the site's default number of spares", 0, 0, take_option},
};

/* Slurm hands options down in these, so a job that this one submits would get spares too. */
static const char *handed_down[] = {
    "_SLURM_SPANK_OPTION_torchpass_torchpass_spares",
    "_SLURM_SPANK_OPTION_torchpass_torchpass",
};

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
    if (spank_context() != S_CTX_ALLOCATOR)
        return 0;
    /* They describe the job from which this one is submitted. */
    unsetenv(ASKED_NODES);
    unsetenv(HIDDEN_SPARES);
    for (size_t i = 0; i < sizeof options / sizeof *options; i++)
        if (spank_option_register(spank, &options[i]) != ESPANK_SUCCESS)
            return -1;
    return 0;
}

/* Slurm calls this after the filter. */
int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
    if (!is_asked_for)
        return 0;
    if (!getenv(ASKED_NODES)) {
        slurm_error("torchpass: no spares were added, since this site's cli_filter.lua does not call "
                    "torchpass.lua. Tell its admins; meanwhile raise --nodes and use torchpass-run --spares.");
        exit(1); /* Slurm passes over the errors of an optional plugin. */
    }
    for (size_t i = 0; i < sizeof handed_down / sizeof *handed_down; i++) {
        unsetenv(handed_down[i]);
        spank_job_control_unsetenv(spank, handed_down[i]);
    }
    return 0;
}

static long read_count(spank_t spank, const char *name)
{
    char text[32];

    return spank_getenv(spank, name, text, sizeof text) == ESPANK_SUCCESS ? atol(text) : 0;
}

/* The variable holds a count, or for GPUs a list such as "h100:8,a100:8". */
static void scale(spank_t spank, const char *name, long asked, long total)
{
    char text[256], scaled[2 * sizeof text] = "", *rest;
    size_t length = 0;

    if (spank_getenv(spank, name, text, sizeof text) != ESPANK_SUCCESS)
        return;
    for (char *item = strtok_r(text, ",", &rest); item; item = strtok_r(NULL, ",", &rest)) {
        char *colon = strrchr(item, ':'), *digits = colon ? colon + 1 : item;
        long count = atol(digits);

        if (count <= 0 || count % total)
            return;
        length += snprintf(scaled + length, sizeof scaled - length, "%s%.*s%ld", length ? "," : "",
                           (int)(digits - item), item, count / total * asked);
    }
    spank_setenv(spank, name, scaled, 1);
}

/* Slurm calls this just before a task starts. A script may compute its batch size from these counts. */
int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    static const char *counts[] = {"SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_NTASKS", "SLURM_NPROCS",
                                   "SLURM_GPUS"};
    long asked = read_count(spank, ASKED_NODES), total = read_count(spank, "SLURM_JOB_NUM_NODES");
    uint32_t step;
    char spares[32];

    if (spank_get_item(spank, S_JOB_STEPID, &step) != ESPANK_SUCCESS || step != SLURM_BATCH_SCRIPT)
        return 0;
    if (asked <= 0 || total <= asked)
        return 0;
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
        scale(spank, counts[i], asked, total);
    snprintf(spares, sizeof spares, "%ld", total - asked);
    spank_setenv(spank, HIDDEN_SPARES, spares, 1);
    return 0;
}

/*
 * A Lua function of one argument, for the filter, which cannot set a variable itself. It looks up the Lua
 * that Slurm has loaded, and so suits every version and needs no headers.
 */
int torchpass_record_nodes(void *lua)
{
    const char *(*to_string)(void *, int, size_t *) = dlsym(RTLD_DEFAULT, "lua_tolstring");
    const char *nodes = to_string ? to_string(lua, 1, NULL) : NULL;

    if (nodes)
        setenv(ASKED_NODES, nodes, 1);
    return 0;
}
