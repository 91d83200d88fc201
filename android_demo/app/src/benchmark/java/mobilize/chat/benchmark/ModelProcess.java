package mobilize.chat.benchmark;

import static java.nio.charset.StandardCharsets.UTF_8;

import android.content.ComponentName;
import android.content.Context;
import android.content.Intent;
import android.content.ServiceConnection;
import android.os.IBinder;
import android.os.Process;
import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.file.Files;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import mobilize.chat.Disk;
import mobilize.chat.Json;
import org.json.JSONException;

/** A {@link ModelService}, as the Activity's process sees it: a folder that takes steps and gives events. */
final class ModelProcess implements ServiceConnection {
    private static final long KILL_SECONDS = 30;

    private final Context context;
    private final File folder;
    private final RandomAccessFile events;
    private final AtomicBoolean bound = new AtomicBoolean(true);
    private final CountDownLatch death = new CountDownLatch(1);
    private int steps;
    /** 0 until the worker's first event gives it. */
    int pid;

    ModelProcess(Context context, File folder) throws IOException {
        this.context = context;
        this.folder = folder;
        Files.createDirectories(folder.toPath());
        events = new RandomAccessFile(new File(folder, "events"), "rw");
    }

    void start(String[] sensors, int idleSeconds, boolean usesLibrary) throws IOException {
        Intent job = new Intent(context, ModelService.class)
                .putExtra(ModelService.FOLDER, folder.getPath())
                .putExtra(ModelService.SENSORS, sensors)
                .putExtra(ModelService.IDLE_SECONDS, idleSeconds)
                .putExtra(ModelService.USES_LIBRARY, usesLibrary);
        // An important binding gets the cores of the app that is on the screen, and its claim to memory.
        if (!context.bindService(job, this, Context.BIND_AUTO_CREATE | Context.BIND_IMPORTANT)) {
            death.countDown();
            throw new IOException("Android refused to start the model's process.");
        }
    }

    /** The worker waits until a step's file is complete. */
    void submit(String step) throws IOException {
        Files.write(new File(folder, steps++ + ".step").toPath(), step.getBytes(UTF_8));
    }

    /** The complete lines that have come since the last call. */
    List<String> read() throws IOException, JSONException {
        byte[] bytes = new byte[(int) (events.length() - events.getFilePointer())];
        events.readFully(bytes);
        List<String> lines = new ArrayList<>();
        int start = 0;
        for (int end = 0; end < bytes.length; end++) {
            if (bytes[end] == '\n') {
                lines.add(new String(bytes, start, end - start, UTF_8));
                start = end + 1;
            }
        }
        if (pid == 0 && !lines.isEmpty()) {
            pid = Json.parse(lines.get(0)).getInt("pid");
        }
        events.seek(events.getFilePointer() - (bytes.length - start));
        return lines;
    }

    boolean hasDied() {
        return death.getCount() == 0;
    }

    /** Waits until the process is gone, so that the next job gets a new one. Returns what it wrote to stderr. */
    String end() throws IOException, JSONException, InterruptedException {
        try {
            double end = Benchmark.seconds() + KILL_SECONDS;
            while (!hasDied() && Benchmark.seconds() < end) {
                read(); // A process that is still starting has yet to give its id.
                if (pid != 0) {
                    Process.killProcess(pid);
                    death.await(KILL_SECONDS, TimeUnit.SECONDS);
                }
                death.await(50, TimeUnit.MILLISECONDS);
            }
        } finally {
            unbind();
            events.close();
        }
        return Disk.text(new File(folder, "log"));
    }

    @Override
    public void onServiceConnected(ComponentName name, IBinder service) {}

    @Override
    public void onServiceDisconnected(ComponentName name) {
        unbind();
        death.countDown();
    }

    @Override
    public void onBindingDied(ComponentName name) {
        onServiceDisconnected(name);
    }

    private void unbind() {
        if (bound.getAndSet(false)) {
            context.unbindService(this);
        }
    }
}
