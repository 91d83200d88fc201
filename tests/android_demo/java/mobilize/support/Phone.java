package mobilize.support;

import static org.robolectric.Shadows.shadowOf;

import android.app.ActivityManager;
import android.app.Application;
import android.content.Context;
import android.content.ContextWrapper;
import android.content.res.AssetManager;
import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;
import mobilize.android.ChatOptions;
import mobilize.android.LoadOptions;
import mobilize.android.MobilizeException;
import mobilize.android.Model;
import mobilize.android.ReplyOptions;
import mobilize.android.Source;
import org.junit.Assert;
import org.junit.rules.ExternalResource;
import org.robolectric.RuntimeEnvironment;

/** Robolectric's phone, with the app's storage, and the models that a test has loaded. */
public final class Phone extends ExternalResource {
    public Application app;
    /** What the library is given. It has the packs that {@link #installPacks} named last. */
    public Context context;
    private final List<Model> models = new ArrayList<>();

    @Override
    protected void before() {
        context = app = RuntimeEnvironment.getApplication();
        setRam(1L << 40);
    }

    @Override
    protected void after() {
        models.forEach(Model::close);
    }

    public static void setRam(long bytes) {
        ActivityManager.MemoryInfo memory = new ActivityManager.MemoryInfo();
        memory.totalMem = bytes;
        shadowOf(RuntimeEnvironment.getApplication().getSystemService(ActivityManager.class)).setMemoryInfo(memory);
    }

    public void updateTheApp(long millis) {
        shadowOf(app.getPackageManager()).getInternalMutablePackageInfo(app.getPackageName()).lastUpdateTime = millis;
    }

    public void installPacks(File... archives) throws Exception {
        AssetManager assets = AssetManager.class.getConstructor().newInstance();
        for (File archive : archives) {
            AssetManager.class.getMethod("addAssetPath", String.class).invoke(assets, archive.getPath());
        }
        context = new ContextWrapper(app) {
            @Override
            public Context getApplicationContext() {
                return this;
            }

            @Override
            public AssetManager getAssets() {
                return assets;
            }
        };
    }

    public static <T> T await(CompletableFuture<T> result) throws Exception {
        return result.get(300, TimeUnit.SECONDS);
    }

    public static Throwable failureOf(CompletableFuture<?> result) {
        return Assert.assertThrows(ExecutionException.class, () -> await(result)).getCause();
    }

    public static void assertFails(MobilizeException.Kind kind, String words, CompletableFuture<?> result) {
        Throwable failure = failureOf(result);
        if (!(failure instanceof MobilizeException own && own.kind == kind && own.getMessage().contains(words))) {
            throw new AssertionError("expected " + kind + " with \"" + words + "\"", failure);
        }
    }

    public CompletableFuture<Model> loading(Source source, LoadOptions options) {
        return Model.load(context, source, options);
    }

    public Model load(Source source, LoadOptions options) throws Exception {
        models.add(await(loading(source, options)));
        return models.get(models.size() - 1);
    }

    public Model load(String bundle) throws Exception {
        return load(Source.file(Known.bundle(bundle)), new LoadOptions());
    }

    /** One start of an app: it loads the model, and has it write a few tokens. */
    public String answer(Source source, LoadOptions options) throws Exception {
        try (Model model = load(source, options)) {
            return answer(model);
        }
    }

    public String answer(Source source) throws Exception {
        return answer(source, new LoadOptions());
    }

    public static String answer(Model model) throws Exception {
        var chat = model.chat(new ChatOptions().temperature(0));
        return await(chat.send("Say it: one two one two one", new ReplyOptions().maxTokens(24), chunk -> {})).text;
    }

    /** The library's files whose names end so. */
    public List<Path> files(String ending) throws IOException {
        try (Stream<Path> all = Files.walk(app.getNoBackupFilesDir().toPath())) {
            return all.filter(path -> path.toString().endsWith(ending)).sorted().toList();
        }
    }

    public Path file(String ending) throws IOException {
        Assert.assertEquals(files(ending).toString(), 1, files(ending).size());
        return files(ending).get(0);
    }

    /** The storage that the app's files take, without their holes. */
    public long storedBytes() throws Exception {
        Process du = new ProcessBuilder("du", "-sB1", app.getNoBackupFilesDir().getPath()).start();
        return Long.parseLong(new String(du.getInputStream().readAllBytes()).split("\t")[0]);
    }
}
