"""Every threshold by which `graphed` decides whether to watch, capture, keep or drop a graph."""

# The budget: spent <= saved + SHARE * time in calls + GRACE
SHARE = 0.1
GRACE = 1.0  # seconds
FIRST_STARTS = 4  # signatures that may be warmed up for a first graph, whatever they cost
FIRST_RECURRENCES = 3  # calls that a signature after the first needs for such a warm-up
EAGER_SAMPLES = 16  # of the latest plain calls, whose quickest stands for eager's time
EAGER_SECONDS_A_NODE = 8e-6  # stands in for that, until a call has run unwatched
EAGER_SECONDS_AN_OPERATOR = 7e-6  # the same, with views, if that comes to more
REPLAY_SECONDS_A_NODE = 1.5e-6  # the least that a replay is taken to need
WATCHED_SECONDS_AN_OPERATOR = 150e-6  # stands in for the time of a warm-up that also imports

# The seconds that a rehearsal or a rank assumes, so that every run decides alike
MODELLED_EAGER = 1e-3
MODELLED_REPLAY = 0.25e-3
MODELLED_WARM_UP = 2e-3
MODELLED_CAPTURE = 4e-3
MODELLED_OPTIMIZATION = 0.1

# The back-off. After so many of each, every further one doubles the wait for the next attempt
FREE_WARM_UPS = 12  # that have led to no capture
FREE_RECURRING = 32  # the same, of signatures that had come before
FREE_CAPTURES = 32  # whose graphs have not been used again
FREE_FAILURES = 2  # signatures or paths that were given up
FAULTS_A_FAILURE = 3  # warm-ups in a row that changed state; with a growing cache, no key recurs
CASES_FOR_CHANCE = 16  # signatures with no replay. With twice as many, each must come once more
LONGEST_WAIT = 256  # times that a signature has to come
MOST_REMEMBERED = 1024  # signatures and paths that are waiting
MOST_UNUSED_IF_RAISING = 64  # attempts, before fallback="raise" says that nothing recurs
ATTEMPTS_AFTER_FREEZE = 4  # warm-ups and captures, for a graph that the budget had put off

# How far waiting calls may outnumber replays, before a warning says why
PATIENCE_FOR_SIGNATURES = 52
PATIENCE_FOR_PATHS = 6
PATIENCE_FOR_VALUES = 2  # paths that go by a float, or by an array's contents
CHANGES_OF_STATE = 4  # of one signature, before its state is blamed for a wait

# Calls that cannot replay skip the dispatcher
FALLBACKS_BEFORE_BYPASS = 8
BYPASSES = (2, 6, 16, 36, 78, 162)  # one less than primes, so that no cycle of calls hides in them
EAGER_CALLS_A_REPLAY = 4  # above this, replays are rare enough to leave to the native launcher

# The cache
MOST_NODES = 100_000  # in a function's graphs; the driver holds about 12 KB of the host's for each
LEAST_NODES = 64  # that a graph counts as, for its guards and its launcher
MOST_LINES = 2048  # signatures, of which only those without a graph are forgotten
MOST_STATES = 8  # of one signature, such as train() and eval()
MOST_PATHS = 32  # of one signature
MOST_AWAITING = 8  # forward passes of one signature, each with a graph, before any backward
LEAST_TURNED_AWAY = 16  # forward passes that found all of those awaiting, before the graphs go

# Numbers and objects that change
NEW_NUMBERS = 3  # new signatures in a row that differ only in numbers, before each must recur
VALUES_IN_A_ROW = 3  # of one argument, before it is traced
VALUES_IN_ALL = 12  # the same, with other calls in between
FLOATS_IN_ALL = 5  # the same for floats, which seldom come again
OUTSIDE_CHANGES = 2  # of a number in the state, as a scheduler makes, before it is carried
FRESH_CALLS = 3  # with a new object of one class, before such objects are keyed by structure
DEAD_OBJECTS = 2  # arguments that died before any replay, after which a new one must come twice
AGREEING_SURVEYS = 2  # for the device of calls that have only objects, before it is taken as known
MOST_COPIED_BACK = 64 << 20  # bytes; a larger object is better served by a graph of its own
MOST_HOOKINGS = 256  # functions and calls that are hooked, each of which takes a warm-up
MOST_WIDENINGS = 16  # of the carried state, each of which drops all graphs

# Sizes that change
SIZES_IN_A_ROW = 5  # new ones, before a family of calls is listed
SIZES_IN_ALL = 12  # the same, with other calls in between
CALLS_BEFORE_LISTING = 6  # of a family whose state grows, which spares a prompt's first call
MISSES_BEFORE_LISTING = 2  # calls that no routine covers, before another is made
CALLS_BETWEEN_RARE_MISSES = 32  # that routines cover
WEIGHT_OF_A_RARE_MISS = 1 / 8  # among those misses
LEAST_LISTED = 32  # calls that a routine's graphs have to stand for, to pay for its checks
LINES_A_STEP = 4  # further ones, for each step between its graphs
LEAST_LINES = 3  # between two steps. Fewer cost less as calls than as a graph
REPLAYS_A_VAIN_CALL = 3  # that make up for one which launched graphs and then ran eagerly
MOST_VAIN_CALLS = 32  # beyond those, before a family is given up
MOST_LEAVES = 4096  # in a call's arguments, with all objects opened
MOST_SIZES = 2048  # of one family, whose calls are counted
MOST_FAMILIES = 32
MOST_ROUTINES = 4  # of one family
MOST_BYTES_FOR_SIZES = 512 << 20  # in a routine's pool, beyond which no more sizes get a graph
REPLAYS_BEFORE_PROMOTION = 512  # of one size, before it gets a signature and a native launcher
WRITING_REPLAYS_BEFORE_PROMOTION = 64  # the same for a cache that is written in place, in steps
UPDATES_BEFORE_INSTANTIATING = 2  # of a shared executable, for one size
MOST_INSTANTIATED = 16_000  # nodes in a routine's executables, beyond which sizes go on sharing

# A call with more than these is a whole loop, and is not listed
MOST_STEP_OPERATORS = 10_000  # each of which takes about a millisecond to list
MOST_STEP_READS = 16  # of the device. With no gradients, it has parts until its sizes recur

# Parts
LEAST_PART_SECONDS = 30e-6  # of a module's eager call, which is about what a replay takes
BRIEF_PART_SECONDS = 300e-6  # of the same, below which its graph has to wait for the budget to grow
EAGER_CALLS_A_FIRST_GRAPH = 40  # what a part's warm-up and capture are expected to cost
PART_GRACE = 0.1  # seconds. In place of GRACE, for what one part may spend after its first graph
LEADING_SHARE = 1 / 8  # of the outer call's time, above which a part's first graph is free
TOLERATED_FORWARD = 1.25  # of eager's time, for a part whose backward replays too
CALLS_BEFORE_WARNING = 8  # eager ones, after which the warning waits no longer for the parts

# Giving a signature up
MOST_MOVING_CALLS = 3  # warm-ups in a row that change state which cannot be carried
MOST_FAILURES = 3  # captures
FAILURES_AMONG_TRACERS = 2  # captures, before the next does without tracers
STEPS_OF_A_COUNTER = 7  # new paths in a row whose integers rise or fall; by chance, 1 in 2,520
MOST_READS = 256  # of the device, in one call
MOST_MOVING_SHAPES = 3  # of results that depend on data, which differ between two warm-ups
MOST_OUTGROWN = 3  # captures that needed more than one set of guards, before each walks anew
MOST_REWARMS = 2  # times that a signature warms up anew after its replays kept stopping midway
REPLAYS_A_STOP = 16  # finishing a call that stopped at a break costs about what these save
USER_LOCK_SECONDS = 0.25  # that a capture waits for a lock which the function takes
LOCK_SECONDS = 2.0  # that a call waits for another thread's capture, before it runs eagerly
STALL_SECONDS = 5e-3  # in a host call, after which other threads stop waiting for that replay

# Threads that wait for a capture
SETTLING_SECONDS = 0.25  # that a capture waits for other threads to leave locks and operators
HELPER_SECONDS = 0.05  # that a capture is in one call, before a framework's threads may serve it
CALLBACK_SECONDS = 1.0  # that it sleeps, before it gives way to any other thread that C has made
DEADLOCK_SECONDS = 30.0  # that a capture sleeps in one call, before threads go on and it raises
LONGEST_HOLD_SECONDS = 600.0  # after which threads go on, whatever the capture does

# Replays that need the host between few operators are timed against eager calls
OPERATORS_A_STEP = 12  # a step costs the host about as much as three eager operators
REPLAYS_BEFORE_TIMING = 256
TIMED_CALLS = 15  # of each kind
TOLERATED_SLOWDOWN = 1.1

# Optimizing unasked
REPLAYS_BEFORE_OPTIMIZING = 256
SHARE_BETWEEN_LOOKS = 1 / 8  # of the replays so far, before the next look at the budget,
REPLAYS_BETWEEN_LOOKS = 8  # or this many if that is more
OPTIMIZING_SHARE = 0.25  # of what replays have saved
OPTIMIZING_CAPTURES = 4  # an optimization is expected to cost this many captures,
OPTIMIZING_SECONDS_A_KIND = 0.08  # and this for each kind of operator, if no proof is cached
OPTIMIZING_GROWTH = 1.5  # of that estimate, over the time of a try that was cut short
OPTIMIZING_MEMORY_SHARE = 0.1  # of the function's state and pool,
OPTIMIZING_BYTES = 128 << 20  # or this much if that is more
REPLAYS_BETWEEN_TIMINGS = 8  # of parallel branches, as a multiple of the replays so far

# The most that an optimized graph's time may be, as a ratio to that of the graph before
FUSED_RATIO = 1.02  # within the timing's noise
PARALLEL_RATIO = 0.97  # its branches cost memory

# Memory
TOLERATED_POOL_RATIO = 1.25  # of a pool to what its largest graph needs
TOLERATED_POOL_BYTES = 32 << 20  # of the difference. Beyond both, the graphs move to a new pool
MOVES_A_GRAPH = 4  # sizes in random order need about two
CALLS_A_DROP = 8  # eager calls for each unit of back-off, after memory has run out
REPAYING_REPLAYS = 256  # between two such drops, which make it worth capturing again at once
