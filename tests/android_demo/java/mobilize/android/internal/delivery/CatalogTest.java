package mobilize.android.internal.delivery;

import static mobilize.support.Phone.answer;
import static mobilize.support.Phone.assertFails;
import static mobilize.support.Phone.await;
import static mobilize.support.Phone.failureOf;
import static mobilize.support.Phone.setRam;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;

import java.nio.file.Files;
import java.util.Arrays;
import java.util.List;
import mobilize.android.MobilizeException;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.Model;
import mobilize.android.Source;
import mobilize.support.Known;
import org.json.JSONArray;
import org.json.JSONObject;
import org.junit.Before;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;
import org.robolectric.annotation.ConscryptMode;
import org.robolectric.shadows.ShadowBuild;
import org.robolectric.shadows.ShadowLog;

/** Choosing a bundle from a catalog, and updating it. */
@RunWith(RobolectricTestRunner.class)
@ConscryptMode(ConscryptMode.Mode.OFF)
@Config(sdk = 35)
public class CatalogTest extends OnlinePhone {
    private Source catalog;

    @Before
    public void nameTheCatalog() {
        catalog = Source.catalog("chat", server.url("catalog.json"));
    }

    private static JSONObject entry(String name) throws Exception {
        return new JSONObject().put("url", name + ".litertlm").put("sha256", Known.sha256(name))
                .put("size_bytes", Known.bundle(name).length());
    }

    private void publish(JSONObject... entries) throws Exception {
        JSONObject document = new JSONObject().put("schema", 1).put("bundles", new JSONArray(Arrays.asList(entries)));
        server.files.put("catalog.json", document.toString().getBytes());
    }

    /** Starts the app with a model that it has, and waits for its look at the catalog. */
    private int startAndCheck() throws Exception {
        int context = start(catalog);
        Known.waitUntil(() -> Thread.getAllStackTraces().values().stream()
                .noneMatch(stack -> Arrays.toString(stack).contains("scheduleUpdate")));
        return context;
    }

    @Test
    public void anEntryWhoseFileIsMissingGivesWayToTheNext() throws Exception {
        server.files.remove("talker.litertlm");
        publish(entry("talker"), entry("short"));
        assertEquals(SHORT, start(catalog));
    }

    @Test
    public void anUpdateWhoseLoadsWereInterruptedIsTriedAgainInADay() throws Exception {
        publish(entry("short"));
        start(catalog);
        publish(entry("talker"));
        assertTrue(await(Model.update(phone.context, catalog, options)));
        Files.writeString(phone.file(Known.sha256("talker")).resolve("CPU.loading"), "{\"count\": 2}");
        assertEquals(SHORT, startAndCheck());
        long until = new JSONObject(Files.readString(phone.file(".rejected"))).getLong("until");
        assertEquals(24, Math.round((until - System.currentTimeMillis()) / 3.6e6));
    }

    @Test
    public void theBestEntryThatThePhoneFitsIsTaken() throws Exception {
        setRam(4_000_000_000L);
        publish(
                entry("talker").put("ram_bytes", 2_000_000_001L),
                entry("talker").put("runtime", "0.100.0").put("size_bytes", "of a later form"),
                entry("talker").put("backend", "npu"),
                entry("talker").put("cache_bytes", 1L << 40),
                entry("short").put("ram_bytes", 2_000_000_000L).put("runtime", "0.9.0").put("a later key", 1),
                entry("talker"));
        assertEquals(SHORT, start(catalog));
        await(Model.delete(phone.context, catalog));
        publish(entry("talker").put("ram_bytes", 3_000_000_000L));
        assertFails(Kind.LOW_MEMORY, "needs about 3.00 GB", phone.loading(catalog, options));
    }

    @Test
    public void aFirstEntryThatDoesNotLoadGivesWayToTheNextWhichIsThenKeptUpToDate() throws Exception {
        publish(entry("future"), entry("gpu").put("cache_bytes", 1L << 40), entry("short"));
        assertEquals(SHORT, start(catalog));
        assertFalse(await(Model.update(phone.context, catalog, options)));
        publish(entry("gpu").put("cache_bytes", 1L << 40), entry("talker"));
        assertTrue(await(Model.update(phone.context, catalog, options)));
        assertEquals(TALKER, startAndCheck());
        assertEquals(3, server.starts().size());
    }

    @Test
    public void theCatalogCanCureAModelThatNoLongerLoads() throws Exception {
        publish(entry("short").put("ram_bytes", 1_000_000_000));
        start(catalog);
        setRam(1_000_000_000);
        publish(entry("talker").put("ram_bytes", 1000));
        assertFails(Kind.LOW_MEMORY, "1.00 GB", phone.loading(catalog, options));
        assertFalse(runTheJob());
        assertEquals(TALKER, startAndCheck());
    }

    @Test
    public void anEntryThatNamesThePhoneWinsAndSetsTheBackend() throws Exception {
        ShadowBuild.setModel("Pixel 8");
        publish(entry("short"), entry("gpu").put("backend", "CPU").put("phones", new JSONArray(List.of("Pixel 8"))));
        Model model = phone.load(catalog, options);
        assertEquals(4400, model.info.context);
        assertEquals(null, model.gpuFailure);
    }

    @Test
    public void anEntrySetsTheCapUnlessTheAppDoes() throws Exception {
        publish(entry("gpu").put("backend", "cpu").put("context", 640));
        assertEquals(640, start(catalog));
        assertEquals(512, phone.load(catalog, options.context(512)).info.context);
    }

    @Test
    public void theCatalogThatMobilizeWritesIsRead() throws Exception {
        server.files.put("catalog.json",
                ("\ufeff" + Known.facts().getString("catalog").replace("\n", "\r\n")).getBytes("UTF-8"));
        server.files.put("released%20with%20a%20drafter.litertlm", Known.bytes("released with a drafter"));
        phone.load(catalog, options);
        assertEquals(List.of(0), server.starts());
    }

    @Test
    public void anUpdateArrivesInTheBackgroundAndTheOldModelGoesOnceItHasAnswered() throws Exception {
        publish(entry("short"));
        start(catalog);
        assertFalse(await(Model.update(phone.context, catalog, options)));
        publish(entry("talker"));
        Model old = phone.load(catalog, options);
        assertFalse(runTheJob());
        assertEquals(2, phone.files("model.litertlm").size());
        assertEquals(TALKER, startAndCheck());
        phone.file("model.litertlm");
        assertEquals(SHORT, old.info.context);
        assertFalse(answer(old).isEmpty());
        assertEquals(List.of(0, 0), server.starts());
    }

    @Test
    public void aBrokenCatalogLeavesTheWorkingModelAlone() throws Exception {
        publish(entry("short"));
        start(catalog);
        String whole = "{\"schema\": 1, \"bundles\": [" + entry("talker") + "]}";
        for (String text : List.of(
                "", "<html>", "[]", "{\"schema\": 1, \"bundles\": []}", "{\"schema\": 1, \"bundles\": [7]}",
                whole.replace(": 1,", ": 2,"), whole.substring(0, 60), whole.replace("sha256", "sha1"),
                whole.replace("talker.litertlm", "http://127.0.0.1/a"),
                        whole.replace("\"size_bytes\":", "\"size_bytes\":-"),
                whole + " ".repeat(1 << 20), "[".repeat(100_000))) {
            server.files.put("catalog.json", text.getBytes());
            assertFails(Kind.CATALOG, "catalog.json", Model.update(phone.context, catalog, options));
            assertEquals(SHORT, startAndCheck());
        }
        server.after();
        assertFails(Kind.NETWORK, "catalog.json", Model.update(phone.context, catalog, options));
        assertEquals(SHORT, startAndCheck());
        assertEquals(List.of(0), server.starts());
        assertFalse(ShadowLog.getLogsForTag("mobilize").isEmpty());
    }

    @Test
    public void anUpdateThatIsDamagedOrDoesNotLoadOrAnswerIsDroppedAndNotFetchedAgain() throws Exception {
        publish(entry("short"));
        start(catalog);
        server.files.get("talker.litertlm")[50_000] ^= 1;
        for (String name : List.of("talker", "future", "puppet")) {
            publish(entry(name), entry("gpu"));
            int before = server.starts().size();
            assertEquals(SHORT, startAndCheck());
            assertFalse(runTheJob());
            assertEquals(SHORT, startAndCheck());
            assertTrue(failureOf(Model.update(phone.context, catalog, options)) instanceof MobilizeException);
            assertEquals(before + 1, server.starts().size());
            assertEquals(List.of(), jobs());
            phone.file("model.litertlm");
        }
    }

    @Test
    public void anUpdateThatIsWithdrawnIsDeleted() throws Exception {
        publish(entry("short"));
        start(catalog);
        publish(entry("talker"));
        server.faults.add(request -> request.send(9000));
        server.faults.add(request -> request.head(403));
        assertFails(Kind.NETWORK, "403", Model.update(phone.context, catalog, options));
        phone.file("model.litertlm.partial");
        publish(entry("short").put("threads", 1));
        assertEquals(SHORT, startAndCheck());
        assertEquals(List.of(), phone.files("model.litertlm.partial"));
        assertEquals(1, new JSONObject(Files.readString(phone.file("current.json"))).getInt("threads"));
    }

    @Test
    public void aLostModelIsReplacedByWhatTheCatalogListsNow() throws Exception {
        publish(entry("short"));
        start(catalog);
        Known.overwrite(phone.file("model.litertlm"), 0, new byte[99]);
        server.files.remove("short.litertlm");
        publish(entry("talker"));
        assertEquals(TALKER, start(catalog));
    }
}
