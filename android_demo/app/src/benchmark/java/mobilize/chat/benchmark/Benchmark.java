package mobilize.chat.benchmark;

import android.content.Context;
import java.io.File;
import java.io.FileInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.math.BigInteger;
import java.nio.file.Files;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.time.Instant;
import java.util.Arrays;
import mobilize.android.Model;
import mobilize.android.Source;
import mobilize.chat.Disk;
import mobilize.chat.Json;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;

/**
 * Carries out the plan that mobilize has written: cases, each of jobs, each of the worker's steps. It only records.
 * mobilize computes every figure from the record.
 */
final class Benchmark {
    private static final int SCHEMA = 2;
    private static final int ATTEMPTS = 3;
    private static final double CONDITIONS_PERIOD_SECONDS = 5;
    private static final double RETURN_SECONDS = 60;

    interface Screen {
        boolean isInFront();

        boolean isClosed();

        /** How often the app has left the screen. */
        int pauses();

        void show(String status);
    }

    final Screen screen;
    final Record record;
    final Readings readings;
    double cooldownSeconds;
    double timeoutSeconds;
    /** As of the latest reading. */
    boolean hot;
    boolean staysHot;

    private final Context context;
    private final File planFile;
    private final File work;
    private final String[] sensors = Readings.sensors();
    private double notedAt = seconds();
    private int processes;

    Benchmark(Context context, Screen screen, File planFile, OutputStream out) {
        this.context = context;
        this.screen = screen;
        this.planFile = planFile;
        record = new Record(out);
        readings = new Readings(context);
        work = new File(context.getNoBackupFilesDir(), "benchmark");
    }

    static double seconds() {
        return System.nanoTime() / 1e9;
    }

    /** Throws only if the record can't be written. Any other failure is in the record. */
    void run() throws IOException, InterruptedException {
        record.write("mobilize", "schema", SCHEMA);
        try {
            JSONArray cases = readPlan().getJSONArray("cases");
            for (int i = 0; i < cases.length(); i++) {
                if (cases.getJSONObject(i).isNull("skipped")) {
                    runCase(i, cases.getJSONObject(i));
                }
            }
        } catch (IOException | JSONException e) {
            record.write("error", "text", e.getMessage());
        }
        record.write("end");
    }

    private JSONObject readPlan() throws IOException, JSONException {
        requireReadable(planFile);
        JSONObject plan = Json.parse(Disk.text(planFile));
        if (plan.getInt("schema") != SCHEMA) {
            throw new IOException("The plan and the app are from different versions of mobilize. Write both again.");
        }
        record.write("plan", "plan", plan);
        cooldownSeconds = plan.getDouble("cooldown_s");
        timeoutSeconds = plan.getDouble("timeout_s");
        return plan;
    }

    private void runCase(int index, JSONObject planned) throws IOException, InterruptedException {
        record.write(
                "case",
                "index", index,
                "started", Instant.now().getEpochSecond(),
                "properties", readings.properties(),
                "ram_bytes", readings.ramBytes(),
                "battery", readings.battery(),
                "sensors", new JSONArray(Arrays.asList(sensors)));
        staysHot = false;
        Source source = Source.file(new File(planned.optString("path")));
        try {
            JSONObject model = planned.getJSONObject("model");
            screen.show(model.getString("name"));
            requireHash(new File(planned.getString("path")), model.getString("sha256"));
            deleteCaches(source);
            Disk.requireSpace(work.getParentFile(), planned.getLong("cache_bytes"), "The weight cache");
            JSONArray jobs = planned.getJSONArray("jobs");
            for (int i = 0; i < jobs.length(); i++) {
                screen.show(model.getString("name") + "\n" + jobs.getJSONObject(i).getString("name"));
                runUndisturbed(i, jobs.getJSONObject(i), source);
            }
            record.write("finished");
        } catch (IOException | JSONException | NoSuchAlgorithmException e) {
            record.write("error", "text", e.getMessage());
        } finally {
            deleteCaches(source);
        }
    }

    private void deleteCaches(Source source) {
        Disk.delete(work);
        Model.delete(context, source).join();
    }

    private void runUndisturbed(int index, JSONObject job, Source source)
            throws IOException, JSONException, InterruptedException {
        for (int attempt = 1; ; attempt++) {
            awaitScreen();
            // The first job is the cold load, which writes the weight cache. The library writes one of its own.
            if (index == 0 || job.getBoolean("uses_library")) {
                deleteCaches(source);
                Files.createDirectories(new File(work, "cache").toPath());
            }
            try {
                runJob(index, job);
                return;
            } catch (Job.Disturbed e) {
                record.write("disturbed", "screen_on", readings.screenIsOn());
                if (attempt == ATTEMPTS) {
                    throw leftTheScreen();
                }
            }
        }
    }

    private void runJob(int index, JSONObject planned)
            throws IOException, JSONException, InterruptedException, Job.Disturbed {
        record.write("job", "index", index);
        long began = System.currentTimeMillis();
        ModelProcess process = new ModelProcess(context, new File(work, "job-" + processes++));
        try {
            Job job = new Job(this, process);
            process.start(sensors, (int) (cooldownSeconds + timeoutSeconds + RETURN_SECONDS),
                    planned.getBoolean("uses_library"));
            job.run(planned.getJSONArray("actions"));
        } finally {
            record.write(
                    "log",
                    "stderr", process.end(),
                    "logcat", Readings.logcat(began, "-b", "main", "--pid=" + process.pid),
                    "crashes", Readings.logcat(began, "-b", "crash"));
        }
    }

    private void awaitScreen() throws IOException, InterruptedException {
        for (double end = seconds() + RETURN_SECONDS; !screen.isInFront(); Thread.sleep(100)) {
            tick();
            if (seconds() > end) {
                throw leftTheScreen();
            }
        }
    }

    private static IOException leftTheScreen() {
        return new IOException("The app didn't stay on the screen, so the times would be wrong. "
                + "Unlock the phone, and leave it alone while it runs.");
    }

    /** Call it often. The readings also show whoever follows the record that the app is alive. */
    void tick() throws IOException {
        if (screen.isClosed()) {
            throw new IOException("The app was closed.");
        } else if (!planFile.exists()) { // Every run of mobilize on this phone begins by removing it.
            throw new IOException("The app was stopped by another run of mobilize.");
        } else if (seconds() - notedAt > CONDITIONS_PERIOD_SECONDS) {
            noteConditions();
        }
    }

    void noteConditions() throws IOException {
        hot = readings.noteConditions(record);
        notedAt = seconds();
    }

    private void requireHash(File bundle, String sha256) throws IOException, NoSuchAlgorithmException {
        requireReadable(bundle);
        MessageDigest digest = MessageDigest.getInstance("SHA-256");
        try (InputStream in = new FileInputStream(bundle)) {
            byte[] buffer = new byte[1 << 20];
            for (int count = in.read(buffer); count >= 0; count = in.read(buffer)) {
                digest.update(buffer, 0, count);
                tick();
            }
        }
        if (!new BigInteger(1, digest.digest()).equals(new BigInteger(sha256, 16))) {
            throw new IOException(bundle + " is not the bundle that the plan was written for. Write the plan again.");
        }
    }

    private static void requireReadable(File file) throws IOException {
        if (!file.canRead()) {
            throw new IOException("The app can't read " + file + ". Either it wasn't sent to the phone, or this phone "
                    + "doesn't let apps read that folder.");
        }
    }
}
