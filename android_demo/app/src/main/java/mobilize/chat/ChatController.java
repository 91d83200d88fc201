package mobilize.chat;

import android.content.Context;
import java.io.File;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import mobilize.android.Backend;
import mobilize.android.Chat;
import mobilize.android.LoadOptions;
import mobilize.android.MobilizeException;
import mobilize.android.Model;
import mobilize.android.Progress;
import mobilize.android.Source;
import mobilize.android.Usage;
import mobilize.chat.State.Notice;
import mobilize.chat.State.Phase;

/**
 * All of the app's logic, without the screen. Call it from the main thread: each method returns at once. The work is
 * done in order on one thread, which alone changes the state.
 */
final class ChatController {
    private static final long SAVE_EVERY_NANOS = TimeUnit.SECONDS.toNanos(2);
    private static final long POLL_MILLIS = 20;

    private final Executor worker = Executors.newSingleThreadExecutor();
    private final Context context;
    private final Models models;
    private final ChatFile chatFile;
    private final File cpuMark;
    private final Bot bot;
    private final List<Runnable> listeners = new CopyOnWriteArrayList<>();

    private volatile State state;
    /** The flag that stops every task submitted so far. Only the main thread replaces it. */
    private AtomicBoolean stop = new AtomicBoolean();

    // Only the worker touches these.
    private Model model;
    private String name = "";
    private boolean ignoresMemory;
    private List<Turn> turns = new ArrayList<>();
    private Notice notice = Notice.NONE;
    private String detail = "";
    /** Why the saved chat can't be read. Other notices may cover that, so it is kept until the user has seen it. */
    private String unread;

    ChatController(Context context) {
        this.context = context;
        models = new Models(context);
        chatFile = new ChatFile(new File(context.getNoBackupFilesDir(), "chat.json"));
        cpuMark = new File(context.getNoBackupFilesDir(), "prefers-cpu");
        bot = new Bot(context.getResources());
        publish(Phase.CLOSED);
    }

    State state() {
        return state;
    }

    /** Adds a listener, which runs on the worker thread after each change of {@link #state}. */
    void addListener(Runnable listener) {
        listeners.add(listener);
    }

    void removeListener(Runnable listener) {
        listeners.remove(listener);
    }

    /** Reads the saved chat, and finds and loads the model, unless that has been done. */
    void open() {
        submit(task -> {
            if (state.phase == Phase.CLOSED) {
                try {
                    turns = chatFile.load();
                } catch (IOException e) {
                    unread = e.getMessage();
                }
                load(task, false);
            }
        });
    }

    /** Stops any reply and frees the model. {@link #open} may follow at once. */
    void close() {
        stop();
        submit(task -> {
            unload();
            publish(Phase.CLOSED);
        });
    }

    /** Copies a bundle in and loads it. If it can't be used, the previous bundle stays. */
    void pick(PickedDocument document) {
        stop();
        submit(task -> {
            try {
                publish(Phase.COPYING);
                models.adopt(document, percent -> {
                    if (task.stopped.get()) {
                        throw new IOException("The copy was stopped.");
                    } else if (percent != state.percent) {
                        publish(Phase.COPYING, percent);
                    }
                });
            } catch (IOException | MobilizeException e) {
                note(Notice.PICK_FAILED, e.getMessage());
                return;
            }
            ignoresMemory = false;
            load(task, false);
        });
    }

    /** Loads in spite of a warning, or tries again after a failure. */
    void goOn() {
        submit(task -> {
            ignoresMemory |= notice == Notice.LOW_RAM;
            clearNotice();
            if (model == null) {
                load(task, false);
            }
        });
    }

    void chooseBackend(Backend choice) {
        stop();
        submit(task -> {
            if (choice == Backend.CPU) {
                cpuMark.createNewFile();
            } else {
                cpuMark.delete();
            }
            load(task, choice == Backend.GPU);
        });
    }

    void send(String message, boolean think) {
        submit(task -> {
            dismissNotice();
            turns.add(reply(task, message, think));
            save();
        });
    }

    /** Ends the reply or the copy that is running, and any that is waiting. */
    void stop() {
        stop.set(true);
        stop = new AtomicBoolean();
    }

    void newChat() {
        if (state.phase == Phase.REPLYING) {
            stop();
        }
        submit(task -> {
            turns.clear();
            if (model != null) {
                dismissNotice();
            }
            save();
        });
    }

    private void load(Task task, boolean retriesGpu) throws IOException, InterruptedException {
        unload();
        clearNotice();
        publish(Phase.LOADING);
        Source source = models.find();
        if (source == null) {
            note(Notice.NO_BUNDLE, "");
            return;
        }
        LoadOptions options = new LoadOptions()
                .ignoreMemory(ignoresMemory)
                .retryGpu(retriesGpu)
                .onProgress(progress -> task.events.add(() -> publish(
                        progress.stage == Progress.Stage.COPYING ? Phase.ASSEMBLING : Phase.LOADING,
                        progress.percent)));
        var loading = Model.load(context, source, cpuMark.exists() ? options.backend(Backend.CPU) : options);
        try {
            model = task.await(loading, () -> {
                if (state.phase == Phase.ASSEMBLING) {
                    loading.cancel(false);
                }
            });
        } catch (ExecutionException | CancellationException e) {
            var kind = e.getCause() instanceof MobilizeException failure ? failure.kind : null;
            Notice warning = kind == MobilizeException.Kind.LOW_MEMORY ? Notice.LOW_RAM : Notice.LOAD_FAILED;
            note(kind == MobilizeException.Kind.INTERRUPTED ? Notice.LOAD_INTERRUPTED : warning,
                    e.getCause() == null ? "The copy was stopped." : e.getCause().getMessage());
            return;
        }
        name = model.info.name.isEmpty() ? models.fileName() : model.info.name;
        if (model.gpuFailure != null) {
            note(Notice.GPU_FAILED, model.gpuFailure);
        }
    }

    private void unload() {
        if (model != null) {
            model.close();
            model = null;
        }
    }

    private Turn reply(Task task, String message, boolean think) throws InterruptedException {
        Answering answering = new Answering(message);
        if (model == null) {
            return answering.turn(Turn.Status.FAILED, "No model is loaded.", null);
        }
        Chat chat = bot.chat(model, turns);
        int place = turns.size();
        turns.add(answering.turn(Turn.Status.RUNNING, "", null));
        publish(Phase.REPLYING);
        save();
        var reply = chat.send(message, bot.replyOptions(think && model.info.thinks), chunk -> task.events.add(() -> {
            answering.add(chunk);
            turns.set(place, answering.turn(Turn.Status.RUNNING, "", null));
            publish(Phase.REPLYING);
            if (System.nanoTime() - task.savedNanos > SAVE_EVERY_NANOS) { // Android ends a process with no warning.
                save();
                task.savedNanos = System.nanoTime();
            }
        }));
        try {
            Usage usage = task.await(reply, chat::stop).usage;
            boolean stopped = usage.ending == Usage.Ending.CANCELLED;
            return answering.turn(stopped ? Turn.Status.STOPPED : Turn.Status.DONE, "", usage);
        } catch (ExecutionException e) {
            boolean full = e.getCause() instanceof MobilizeException failure
                    && failure.kind == MobilizeException.Kind.CONTEXT_FULL;
            return full
                    ? answering.turn(Turn.Status.FULL, "", chat.usage())
                    : answering.turn(Turn.Status.FAILED, String.valueOf(e.getCause().getMessage()), chat.usage());
        } finally {
            turns.remove(place);
        }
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
        state = new State(phase, percent, model, name, turns, notice, detail);
        listeners.forEach(Runnable::run);
    }

    private interface Work {
        void run(Task task) throws IOException, InterruptedException;
    }

    /** Gives the worker a piece of work. Afterwards the phase is READY, WAITING or CLOSED. */
    private void submit(Work work) {
        Task task = new Task(stop);
        worker.execute(() -> {
            try {
                work.run(task);
            } catch (IOException | InterruptedException e) {
                note(Notice.LOAD_FAILED, e.getMessage());
            }
            if (state.phase != Phase.CLOSED) {
                publish(model == null ? Phase.WAITING : Phase.READY);
            }
        });
    }

    private static final class Task {
        final AtomicBoolean stopped;
        /** What the library's listeners leave for the worker to do. */
        final BlockingQueue<Runnable> events = new LinkedBlockingQueue<>();
        long savedNanos = System.nanoTime();

        Task(AtomicBoolean stopped) {
            this.stopped = stopped;
        }

        /** Runs the events until there is a result, and {@code onStop} for as long as the task is stopped. */
        <T> T await(CompletableFuture<T> result, Runnable onStop) throws ExecutionException, InterruptedException {
            result.whenComplete((value, error) -> events.add(() -> {}));
            while (!result.isDone() || !events.isEmpty()) {
                if (stopped.get()) {
                    onStop.run();
                }
                Runnable event = events.poll(POLL_MILLIS, TimeUnit.MILLISECONDS);
                if (event != null) {
                    event.run();
                }
            }
            return result.get();
        }
    }
}
