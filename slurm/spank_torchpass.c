/* Gives sbatch and salloc two options. SPANK cannot change a job's size: torchpass.lua does that. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include <slurm/spank.h>

SPANK_PLUGIN(torchpass, 1)

/* The node count before spares were added. sbatch exports SLURM_* even under --export=NONE. */
#define ASKED_NODES "SLURM_TORCHPASS_NODES"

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
    unsetenv(ASKED_NODES); /* It describes the job from which this one is submitted. */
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
