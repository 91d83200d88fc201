package mobilize.chat.benchmark;

import java.io.IOException;
import java.util.ArrayDeque;
import java.util.List;
import java.util.Queue;
import mobilize.chat.Json;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;

/** One try at a job of the plan: passes its steps to a new process, and copies the events to the record. */
final class Job {
    private static final long POLL_MILLIS = 200;
    private static final double START_SECONDS = 60;

    /** The app left the screen, so the model had other cores, or none. */
    static final class Disturbed extends Exception {
        private static final long serialVersionUID = 1;
    }

    private final Benchmark benchmark;
    private final Record record;
    private final ModelProcess process;
    private final int pauses;
    /** For each step that has ended and hasn't been waited for, whether it succeeded. The process's exit comes last. */
    private final Queue<Boolean> endings = new ArrayDeque<>();
    private double heardAt = Benchmark.seconds();

    Job(Benchmark benchmark, ModelProcess process) {
        this.benchmark = benchmark;
        this.record = benchmark.record;
        this.process = process;
        pauses = benchmark.screen.pauses();
    }

    void run(JSONArray actions) throws IOException, JSONException, InterruptedException, Disturbed {
        for (int i = 0; i < actions.length(); i++) {
            JSONObject action = actions.getJSONObject(i);
            if (action.getBoolean("cool_first")) {
                coolDown();
            }
            if (action.getBoolean("graphics_first")) {
                benchmark.readings.noteGraphics(record, process.pid);
            }
            record.write("action", "index", i);
            if (!perform(action) && !action.getBoolean("may_fail")) {
                throw new IOException("LiteRT-LM failed."); // The worker's event has the reason.
            }
        }
        await();
    }

    /** Returns whether every step succeeded. */
    private boolean perform(JSONObject action) throws IOException, JSONException, InterruptedException, Disturbed {
        JSONArray steps = action.getJSONArray("steps");
        for (int i = 0; i < steps.length(); i++) {
            process.submit(steps.getString(i));
            // One repeat is always queued, so that the phone gets no rest.
            for (double end = Benchmark.seconds() + action.getDouble("repeat_s"); Benchmark.seconds() < end; ) {
                process.submit(steps.getString(i));
                if (!await()) {
                    return false;
                }
            }
            if (!await()) {
                return false;
            }
        }
        return true;
    }

    /** Waits for thermal status NONE. A phone that fails to cool once is not waited for again. */
    private void coolDown() throws IOException, JSONException, InterruptedException, Disturbed {
        double end = Benchmark.seconds() + benchmark.cooldownSeconds;
        benchmark.noteConditions();
        while (benchmark.hot && !benchmark.staysHot) {
            if (Benchmark.seconds() >= end) {
                benchmark.staysHot = true;
                record.write("stayed hot");
            }
            poll();
            heardAt = Benchmark.seconds();
        }
    }

    /** Waits for the end of a step, and returns whether it succeeded. */
    private boolean await() throws IOException, JSONException, InterruptedException, Disturbed {
        while (endings.isEmpty()) {
            poll();
        }
        benchmark.noteConditions();
        return endings.remove();
    }

    private void poll() throws IOException, JSONException, InterruptedException, Disturbed {
        Thread.sleep(POLL_MILLIS);
        boolean died = process.hasDied(); // first, so that its last events are still copied
        List<String> lines = process.read();
        record.copy(lines);
        for (String line : lines) {
            follow(Json.parse(line));
        }
        benchmark.tick();
        if (benchmark.screen.pauses() != pauses) {
            throw new Disturbed();
        } else if (died) {
            benchmark.readings.noteDeath(record, process.pid);
            throw new IOException("The model's process died.");
        } else if (process.pid == 0 && Benchmark.seconds() - heardAt > START_SECONDS) {
            throw new IOException("The model's process didn't start. Its log may say why.");
        } else if (process.pid != 0 && Benchmark.seconds() - heardAt > benchmark.timeoutSeconds) {
            record.write("hung");
            throw new IOException("The model's process hung.");
        }
    }

    private void follow(JSONObject event) throws JSONException {
        String kind = event.getString("kind");
        if (kind.equals("done") || kind.equals("failed") || kind.equals("exit")) {
            endings.add(!kind.equals("failed") && event.optInt("code") == 0);
        }
        if (!kind.equals("memory") && !kind.equals("sensor")) {
            heardAt = Benchmark.seconds();
        }
    }
}
