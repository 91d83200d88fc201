package mobilize.chat.engine;

import java.io.File;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import mobilize.chat.engine.State.Notice;
import mobilize.chat.engine.State.Phase;

/**
 * All of the app's logic, without the screen. Call it from the main thread: each method returns at once.
 *
 * <p>The work is done in order on one thread, which alone touches the runtime and the files. So nothing can be freed
 * while a reply is running: whatever frees it waits in the queue behind that reply.
 */
public final class ChatController {
    /** Android ends apps long before RAM is full. */
    private static final double APP_RAM_SHARE = 0.5;
    private static final long SAVE_EVERY_NANOS = TimeUnit.SECONDS.toNanos(2);

    /** The memory that an app can count on here. */
    public final long appRamBytes;
    /** The storage that the app's own bundle takes once it is set up, or 0 if the app came without one. */
    public final long setupBytes;

    private final Executor worker = Executors.newSingleThreadExecutor();
    private final ModelStore store;
    private final ChatFile chatFile;
    /** Exists during a load. If it is there at the start, the process ended during the last load. */
    private final File loadingMark;
    private final File cpuMark;
    private final Bot bot;
    private final List<Runnable> listeners = new CopyOnWriteArrayList<>();

    private volatile State state;
    /** The flag that stops every task submitted so far. Only the main thread replaces it. */
    private AtomicBoolean stop = new AtomicBoolean();

    // Only the worker touches these.
    private Model model;
    private Backend backend = Backend.CPU;
    private Chat chat;
    private List<Turn> turns = new ArrayList<>();
    private Notice notice = Notice.NONE;
    private String detail = "";
    /** Why the saved chat can't be read. Other notices may cover that, so it is kept until the user has seen it. */
    private String unread;

    public ChatController(File filesFolder, ModelStore store, Bot bot, long ramBytes) {
        this.store = store;
        this.chatFile = new ChatFile(new File(filesFolder, "chat.json"));
        this.loadingMark = new File(filesFolder, "loading");
        this.cpuMark = new File(filesFolder, "prefers-cpu");
        this.bot = bot;
        this.appRamBytes = (long) (ramBytes * APP_RAM_SHARE);
        this.setupBytes = store.setupBytes();
        publish(Phase.CLOSED);
    }

    public State state() {
        return state;
    }

    /** Adds a listener, which runs on the worker thread after each change of {@link #state}. */
    public void addListener(Runnable listener) {
        listeners.add(listener);
    }

    public void removeListener(Runnable listener) {
        listeners.remove(listener);
    }

    /** Reads the saved chat, and finds and loads the model, unless that has been done. */
    public void open() {
        new Task() {
            @Override
            void work() throws IOException {
                if (state.phase == Phase.CLOSED) {
                    try {
                        turns = chatFile.load();
                    } catch (IOException e) {
                        unread = e.getMessage();
                    }
                    clearNotice();
                    publish(Phase.LOADING);
                    model = store.find(this);
                    loadOrAsk();
                }
            }
        }.submit();
    }

    /** Stops any reply and frees the model. {@link #open} may follow at once. */
    public void close() {
        stop();
        new Task() {
            @Override
            void work() {
                unload();
                publish(Phase.CLOSED);
            }
        }.submit();
    }

    /** Copies a bundle in and loads it. If it can't be used, the previous bundle stays. */
    public void pick(final Source source) {
        stop();
        new Task() {
            @Override
            void work() throws IOException {
                try {
                    onCopied(Phase.COPYING, State.NO_PERCENT);
                    model = store.adopt(source, this);
                } catch (IOException e) {
                    note(Notice.PICK_FAILED, e.getMessage());
                    return;
                }
                unload();
                loadingMark.delete();
                clearNotice();
                loadOrAsk();
            }
        }.submit();
    }

    /** Loads in spite of a warning, or tries again after a failure. */
    public void goOn() {
        new Task() {
            @Override
            void work() throws IOException {
                boolean warned = notice.isWarning();
                clearNotice();
                if (warned) {
                    load();
                } else if (chat == null) {
                    model = store.find(this);
                    loadOrAsk();
                }
            }
        }.submit();
    }

    public void chooseBackend(final Backend choice) {
        stop();
        new Task() {
            @Override
            void work() throws IOException {
                if (choice == Backend.CPU) {
                    cpuMark.createNewFile();
                } else {
                    cpuMark.delete();
                }
                if (notice == Notice.LOW_RAM) {
                    backend = preferredBackend();
                    return;
                }
                unload();
                clearNotice();
                load();
            }
        }.submit();
    }

    public void send(final String message, final boolean think) {
        new Task() {
            @Override
            void work() {
                dismissNotice();
                reply(message, think, stopped);
            }
        }.submit();
    }

    /** Ends the reply or the copy that is running, and any that is waiting. */
    public void stop() {
        stop.set(true);
        stop = new AtomicBoolean();
    }

    public void newChat() {
        if (state.phase == Phase.REPLYING) {
            stop();
        }
        new Task() {
            @Override
            void work() {
                turns.clear();
                if (chat != null) {
                    chat.forget();
                    dismissNotice();
                }
                save();
            }
        }.submit();
    }

    private void loadOrAsk() throws IOException {
        if (model != null && loadingMark.exists()) {
            backend = preferredBackend();
            note(Notice.LOAD_INTERRUPTED, "");
        } else if (model != null && model.peakBytes > appRamBytes) {
            backend = preferredBackend();
            note(Notice.LOW_RAM, "");
        } else {
            load();
        }
    }

    private Backend preferredBackend() {
        return cpuMark.exists() && model.backends.contains(Backend.CPU) ? Backend.CPU : model.backends.get(0);
    }

    private void load() throws IOException {
        if (model == null) {
            note(Notice.NO_BUNDLE, "");
            return;
        }
        backend = preferredBackend();
        publish(Phase.LOADING);
        loadingMark.createNewFile();
        try {
            chat = new Chat(store.load(model, backend, bot), bot);
        } catch (ChatException e) {
            if (e.damage || backend == Backend.CPU || !model.backends.contains(Backend.CPU)) {
                throw e;
            }
            backend = Backend.CPU;
            note(Notice.GPU_FAILED, e.getMessage());
            publish(Phase.LOADING);
            chat = new Chat(store.load(model, backend, bot), bot);
        } finally {
            loadingMark.delete();
        }
    }

    private void unload() {
        if (chat != null) {
            chat.close();
            chat = null;
        }
    }

    private void reply(String message, boolean think, AtomicBoolean stopped) {
        final List<Turn> earlier = new ArrayList<>(turns);
        List<Turn.Step> none = Collections.emptyList();
        if (chat == null) {
            turns.add(new Turn(message, none, Turn.Status.FAILED, "No model is loaded.", Turn.Stats.UNKNOWN));
            save();
            return;
        }
        turns.add(new Turn(message, none, Turn.Status.RUNNING, "", Turn.Stats.UNKNOWN));
        publish(Phase.REPLYING);
        save();
        Chat.Listener progress = new Chat.Listener() {
            private long savedNanos = System.nanoTime();

            @Override
            public void onProgress(Turn soFar) {
                turns.set(earlier.size(), soFar);
                publish(Phase.REPLYING);
                if (System.nanoTime() - savedNanos > SAVE_EVERY_NANOS) { // Android ends a process with no warning.
                    save();
                    savedNanos = System.nanoTime();
                }
            }
        };
        turns.set(earlier.size(), chat.send(earlier, message, think, stopped, progress));
        save();
    }

    private void save() {
        try {
            chatFile.save(turns);
        } catch (IOException e) {
            note(Notice.CHAT_UNSAVED, e.getMessage());
        }
    }

    private void dismissNotice() {
        if (notice == Notice.CHAT_UNREAD) {
            unread = null;
        }
        clearNotice();
    }

    private void clearNotice() {
        note(unread == null ? Notice.NONE : Notice.CHAT_UNREAD, unread);
    }

    private void note(Notice what, String why) {
        notice = what;
        detail = why == null ? "" : why;
    }

    private void publish(Phase phase) {
        publish(phase, State.NO_PERCENT);
    }

    private void publish(Phase phase, int percent) {
        state = new State(phase, percent, model, backend, turns, notice, detail);
        for (Runnable listener : listeners) {
            listener.run();
        }
    }

    /** A piece of work for the worker. Afterwards the phase is READY, WAITING or CLOSED. */
    private abstract class Task implements Runnable, ModelStore.Progress {
        final AtomicBoolean stopped = stop;

        abstract void work() throws IOException;

        void submit() {
            worker.execute(this);
        }

        @Override
        public void run() {
            try {
                work();
            } catch (IOException e) {
                note(Notice.LOAD_FAILED, e.getMessage());
            }
            if (state.phase != Phase.CLOSED) {
                publish(chat == null ? Phase.WAITING : Phase.READY);
            }
        }

        @Override
        public void onCopied(Phase phase, int percent) throws IOException {
            if (stopped.get()) {
                throw new ChatException("The copy was stopped.");
            }
            if (state.phase != phase || percent != state.percent) {
                publish(phase, percent);
            }
        }
    }
}
